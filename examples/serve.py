"""Serves a run or an exported model over HTTP, with a page on which to try it.

    pip install fastapi python-multipart uvicorn
    python examples/serve.py exported/mine

Then open http://127.0.0.1:8000, or call one of these routes:

    POST /ask         The answer to a question, as JSON with the fields of `fastvqa.Answer`.
    POST /attention   A JPEG of the image, tinted where the model looks to answer the question.
    GET  /health      {"status": "ok"}, with whether the model needs an image, and the risks that it can guarantee.

A POST takes `question`, and optionally `risk` or `min_confidence`, and several `choices`, as `Predictor.ask` does. Send
them with the image in a form, or send them in the address and the image as the body:

    curl -F image=@photo.jpg -F 'question=What colour is the bus?' -F risk=0.1 http://127.0.0.1:8000/ask
    curl --data-binary @photo.jpg 'http://127.0.0.1:8000/ask?question=What+colour+is+the+bus&risk=0.1'

An upload may have 20 MB and 52 megapixels. Bad input gets a 4xx whose `detail` names the cause. No image or question is
kept or logged. A client that is silent for 30 seconds is disconnected. The service has no login, so it listens only on
the loopback address: let other machines reach it through a proxy that has one. The page's files are in serve_page/.
"""

import argparse
import asyncio
import io
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any, NamedTuple

import anyio
import pydantic
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, UploadFile
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import ClientDisconnect
from starlette.types import Message
from uvicorn.protocols.http.h11_impl import H11Protocol

from fastvqa import Answer, InputError, Predictor
from fastvqa.reliability.risk import SHOWN_RISKS
from fastvqa.report.images import draw_attention, resized
from fastvqa.vision import limits

PAGE = Path(__file__).with_name("serve_page")
MAX_UPLOAD_BYTES = 20_000_000
MAX_PIXELS = 52_000_000  # admits a phone's 50 megapixels; a file of a few kilobytes can decode to far more
MAX_BYTES_IN_MEMORY = 1_000_000  # a larger upload waits in a temporary file, so slow clients need not be turned away
THREADS = 2  # each may hold an image at its full size
ATTENTION_SIDE = 768  # in pixels, of the image that /attention returns


class Fields(pydantic.BaseModel):
    """What a request says in its address or its form."""

    question: str
    risk: float | None = None
    min_confidence: float | None = None
    choices: list[str] | None = None


class Submission(NamedTuple):
    """A request's fields, and its image file if it has one."""

    fields: Fields
    image: IO[bytes] | None


class ClosesWhenSilent(H11Protocol):
    """A connection that ends if its client goes silent. uvicorn itself times only the pause after a response."""

    max_silence = 30.0  # in seconds
    silence_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start to time the client."""
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        """Give the client its time afresh, so that a slow upload can finish."""
        self.silence_timer.cancel()
        self._start_timer()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop timing the client."""
        self.silence_timer.cancel()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self.silence_timer = self.loop.call_later(self.max_silence, self._on_silence)

    def _on_silence(self) -> None:
        awaits_our_answer = self.cycle and not self.cycle.more_body and not self.cycle.response_complete
        if awaits_our_answer:
            self._start_timer()
        else:
            self.transport.close()


def with_size_limit(request: Request) -> Request:
    """Return the request with a body that is refused as soon as too much of it has come, whatever length it states."""
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        size += len(message.get("body", b""))
        if size > MAX_UPLOAD_BYTES:
            raise HTTPException(413, f"an upload may have at most {MAX_UPLOAD_BYTES:,} bytes")
        return message

    return Request(request.scope, receive)


def parse_fields(items: list[tuple[str, Any]]) -> Fields:
    """Check the names and values of a request. An empty value counts as absent, since browsers send blank fields."""
    given = ImmutableMultiDict([(name, value) for name, value in items if isinstance(value, str) and value])
    for name in given:
        # If a misspelt `risk` were ignored, the answer would seem to be under a guarantee.
        if name not in Fields.model_fields and name != "image":
            raise HTTPException(422, f"{name} is not one of the fields, which are {', '.join(Fields.model_fields)}")
    try:
        return Fields.model_validate({**given, "choices": given.getlist("choices") or None})
    except pydantic.ValidationError as error:
        causes = [f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors()]
        raise HTTPException(422, "; ".join(causes)) from error


async def read_submission(request: Request) -> AsyncIterator[Submission]:
    """Receive a request whose image is either the one file of a form or the whole body. The file is closed after."""
    request = with_size_limit(request)
    items = request.query_params.multi_items()
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        async with request.form(max_files=1) as form:
            files = [value.file for _, value in form.multi_items() if not isinstance(value, str) and value.size]
            yield Submission(parse_fields(items + form.multi_items()), files[0] if files else None)
    else:
        with SpooledTemporaryFile(MAX_BYTES_IN_MEMORY) as file:
            upload = UploadFile(file, size=0)
            async for chunk in request.stream():
                await upload.write(chunk)
            yield Submission(parse_fields(items), file if upload.size else None)


def attention_jpeg(predictor: Predictor, submission: Submission) -> bytes:
    """Draw where the model looks, on the image as the model reads it. A browser could not itself show DICOM or TIFF."""
    attention = predictor.attention(submission.fields.question, submission.image, choices=submission.fields.choices)
    image = resized(predictor.images.load_image(submission.image), ATTENTION_SIDE)
    jpeg = io.BytesIO()
    draw_attention(image, attention).save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()


def guaranteed_risks(predictor: Predictor) -> list[dict[str, float]]:
    """List the usual risks that the model can guarantee, each with the fraction of val that it then answers."""
    if predictor.trained.fitted.risk is None:
        return []
    guarantees = [predictor.trained.guarantee(risk) for risk in SHOWN_RISKS]
    return [{"risk": each.risk, "coverage": each.coverage} for each in guarantees if each.threshold is not None]


def make_app(predictor: Predictor) -> FastAPI:
    """Return the service's app. This also lowers the size of the images that fastvqa decodes in this process."""
    limits.MAX_PIXELS = MAX_PIXELS
    needs_image = predictor.trained.config.encoder is not None
    threads = anyio.CapacityLimiter(THREADS)
    app = FastAPI(openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])  # or any web page could ask
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))  # which nobody is left to read
    app.mount("/page", StaticFiles(directory=PAGE))

    async def run_model(submission: Submission, job: Callable[[], Any]) -> Any:
        """Run a job in a thread, so that the server goes on taking requests."""
        if needs_image and submission.image is None:
            raise HTTPException(422, "this model needs the question's image, as a form's file or as the request's body")
        try:
            return await anyio.to_thread.run_sync(job, limiter=threads)
        except InputError as error:
            raise HTTPException(422, str(error)) from error

    @app.get("/")
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "needs_image": needs_image, "risks": guaranteed_risks(predictor)}

    @app.post("/ask")
    async def ask(submission: Annotated[Submission, Depends(read_submission)]) -> Answer:
        return await run_model(submission, lambda: predictor.ask(image=submission.image, **dict(submission.fields)))

    @app.post("/attention")
    async def attention(submission: Annotated[Submission, Depends(read_submission)]) -> Response:
        jpeg = await run_model(submission, lambda: attention_jpeg(predictor, submission))
        return Response(jpeg, media_type="image/jpeg")

    return app


def main() -> None:
    """Load the model that the command line names, and serve it until Ctrl-C."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="the folder of a run or of an exported model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default, a GPU if there is one")
    options = parser.parse_args()
    try:
        predictor = Predictor(options.run, options.device)
    except InputError as error:
        sys.exit(f"error: {error}")
    trained = predictor.trained
    if trained.config.encoder is not None and not trained.takes_images:
        sys.exit("error: this model was trained on imported features, which the service cannot make from an image")
    # The log of requests would hold their questions.
    uvicorn.run(make_app(predictor), host="127.0.0.1", port=options.port, http=ClosesWhenSilent, access_log=False)


if __name__ == "__main__":
    main()
