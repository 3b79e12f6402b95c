"""One Predictor under several threads, and the HTTP example on a real server."""

import json
import runpy
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest

from fastvqa import Predictor
from tests.support import ROOT, painted, tiny
from tests.support.backbones import save_backbone, shallow


@pytest.mark.parametrize("backbone", ["updn", *(pytest.param(n, marks=pytest.mark.slow) for n in ("bert", "vilt"))])
def test_threads_get_the_answers_that_one_would(backbone, painted_run, painted_data, painted_source, tmp_path):
    """There are more pictures than the Predictor remembers, and each is asked about twice."""
    run = painted_run
    if backbone != "updn":
        tiny.train(
            painted_data, run := tmp_path / "r", *shallow(save_backbone(backbone, tmp_path / "m")), "--epochs", 1
        )
    jobs = [(text, path) for path in sorted(painted_source.glob("images/val*"))[:50] for text in painted.QUESTIONS]
    alone, shared, interval = Predictor(run, "cpu"), Predictor(run, "cpu"), sys.getswitchinterval()
    wanted = [alone.ask(*job) for job in jobs]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(lambda job: shared.ask(*job), jobs)) == wanted
    finally:
        sys.setswitchinterval(interval)
    assert len({answer.confidence for answer in wanted}) > 50


@pytest.fixture(scope="module")
def post(painted_run):
    uvicorn, _ = pytest.importorskip("uvicorn"), pytest.importorskip("fastapi")
    app = runpy.run_path(str(ROOT / "examples/serve.py"))["make_app"](Predictor(painted_run, "cpu"))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))

    def send(body, headers=(), **query):
        connection = HTTPConnection(*listener.getsockname(), timeout=120)
        connection.request("POST", f"/ask?{urlencode(query, doseq=True)}", body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read().decode()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield send
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("options", [{}, {"risk": 0.01}, {"choices": ["red", "dark green"]}])
def test_the_service_answers_as_the_predictor_does(options, post, painted_run, painted_source):
    picture, question = painted_source / "images/test0.png", painted.QUESTIONS[0]
    status, text = post(picture.read_bytes(), question=question, **options)
    wanted = asdict(Predictor(painted_run, "cpu").ask(question, picture, **options))
    assert status == 200 and json.loads(text) == json.loads(json.dumps(wanted))


def test_bad_input_gets_a_clear_4xx(post, painted_source):
    picture = (painted_source / "images/test0.png").read_bytes()
    for body, options, code, cause in (
        (b"not a picture", {}, 422, "cannot be read as an image"),
        (picture[:60], {}, 422, "cannot be read as an image"),
        (b"", {}, 422, "needs the question's image"),
        (picture, {"question": "?"}, 422, "at least one word"),
        (picture, {"risk": 5}, 422, "a fraction from 0 to 1"),
        (picture, {"risk": "nan"}, 422, "a fraction from 0 to 1"),
        (picture, {"risk": "low"}, 422, "valid number"),
        (picture, {"choices": "red"}, 422, "2 to 100 different texts"),
        (picture, {"headers": {"Content-Type": "multipart/form-data"}}, 415, "not in a form"),
        (picture, {"headers": {"Host": "elsewhere.example"}}, 400, "Invalid host"),
        (bytes(20_000_001), {}, 413, "at most 20,000,000 bytes"),
        (iter([bytes(1_000_000)] * 21), {}, 413, "at most 20,000,000 bytes"),  # in chunks, of no stated length
    ):
        status, text = post(body, **{"question": "What colour is it?"} | options)
        assert status == code and cause in text


def test_the_service_listens_on_loopback(painted_run, monkeypatch):
    uvicorn, _ = pytest.importorskip("uvicorn"), pytest.importorskip("fastapi")
    hosts = []
    monkeypatch.setattr(
        uvicorn.Server, "run", lambda self: hosts.append(self.config.host) or setattr(self, "started", 1)
    )
    monkeypatch.setattr(sys, "argv", ["serve.py", str(painted_run)])
    runpy.run_path(str(ROOT / "examples/serve.py"), run_name="__main__")
    assert hosts == ["127.0.0.1"]
