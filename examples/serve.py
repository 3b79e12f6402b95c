"""Serves a run or an exported model over HTTP, to this machine alone. It needs fastapi and uvicorn.

python examples/serve.py exported/mine
curl --data-binary @photo.jpg 'http://127.0.0.1:8000/ask?question=What+colour+is+the+bus&risk=0.1'
"""

import argparse
import io
from typing import Annotated

import anyio
import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from fastvqa import Answer, InputError, Predictor

LARGEST_UPLOAD = 20_000_000  # bytes
THREADS = 2  # each may hold an image at its full size
CONNECTIONS = 64  # each may hold an upload


def make_app(predictor: Predictor) -> FastAPI:
    """Return an app whose one route, POST /ask, answers a question about the uploaded image."""
    app = FastAPI(docs_url=None, redoc_url=None)
    threads = anyio.CapacityLimiter(THREADS)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])  # or any web page could ask

    @app.post("/ask")
    async def ask(
        request: Request,
        question: str,
        risk: float | None = None,
        choices: Annotated[list[str] | None, Query()] = None,
    ) -> Answer:
        """Answer a question about the image file that is the request's body."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "send the image's bytes as the body, and not in a form")
        image = io.BytesIO()
        async for chunk in request.stream():
            if image.tell() + len(chunk) > LARGEST_UPLOAD:
                raise HTTPException(413, f"an image may have at most {LARGEST_UPLOAD:,} bytes")
            image.write(chunk)

        def answer() -> Answer:
            return predictor.ask(question, image if image.tell() else None, choices=choices, risk=risk)

        try:
            return await anyio.to_thread.run_sync(answer, limiter=threads)
        except InputError as error:
            raise HTTPException(422, str(error)) from error

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    # The log of requests would hold their questions.
    app = make_app(Predictor(options.run))
    uvicorn.run(app, host="127.0.0.1", port=options.port, limit_concurrency=CONNECTIONS, access_log=False)
