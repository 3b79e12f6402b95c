"""The routes of examples/serve.py, on a real server."""

import io
import json
import socket
import time
import zlib
from contextlib import ExitStack, closing
from dataclasses import asdict
from http.client import HTTPConnection
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image

from fastvqa import Predictor
from fastvqa.report.images import draw_attention, resized
from tests.support import ROOT, image_files, painted
from tests.support.images import dicom, saved
from tests.support.service import serving

QUESTION = painted.QUESTIONS[0]
FORM = {"Content-Type": "multipart/form-data; boundary=part"}


@pytest.fixture(scope="module")
def service(painted_run):
    with serving(painted_run) as service:
        yield service


@pytest.fixture(scope="module")
def predictor(painted_run):
    return Predictor(painted_run, "cpu")


@pytest.fixture(scope="module")
def image(painted_source):
    return (painted_source / "images/test0.png").read_bytes()


def request(service, method, route, body=None, headers=()):
    with closing(HTTPConnection(*service.address, timeout=120)) as connection:
        connection.request(method, route, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def post_body(service, image, /, route="/ask", headers=(), **fields):
    return request(service, "POST", f"{route}?{urlencode(fields, doseq=True)}", image, headers)


def form_body(images, **fields):
    parts = [('name="image"; filename="a.png"', image) for image in images]
    for name, values in fields.items():
        parts += [(f'name="{name}"', str(value).encode()) for value in np.atleast_1d(values)]
    heads_and_contents = (f"--part\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode() + c for head, c in parts)
    return b"\r\n".join([*heads_and_contents, b"--part--\r\n"])


def post_form(service, image, /, route="/ask", **fields):
    return request(service, "POST", route, form_body([image], **fields), FORM)


def as_json(answer):
    return json.loads(json.dumps(asdict(answer)))


def wait_until(is_done):
    for _ in range(6000):
        if is_done():
            return
        time.sleep(0.01)
    pytest.fail("the server did not get there")


def begin_upload(service, content_type, start):
    """Return a connection that has sent the start of a long upload."""
    connection = socket.create_connection(service.address)
    head = "POST /ask?question=what HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000000\r\nContent-Type: {}\r\n\r\n"
    connection.sendall(head.format(content_type).encode() + start)
    return connection


@pytest.mark.parametrize("post", [post_body, post_form])
@pytest.mark.parametrize("options", [{}, {"risk": 0.01}, {"min_confidence": 0.999}, {"choices": ["red", "vert foncé"]}])
def test_the_service_answers_as_the_predictor_does(options, post, service, predictor, image):
    status, text = post(service, image, question=QUESTION, **options)
    assert status == 200
    assert json.loads(text) == as_json(predictor.ask(QUESTION, io.BytesIO(image), **options))


def test_a_form_may_leave_fields_blank_or_to_the_address(service, image):
    plain = post_body(service, image, question=QUESTION)
    assert post_form(service, image, question=QUESTION, risk="", choices="") == plain
    assert post_form(service, image, f"/ask?{urlencode({'question': QUESTION})}") == plain


@pytest.mark.parametrize("post", [post_body, post_form])
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "DICOM"])
def test_an_upload_that_waits_on_the_disk_is_read_as_any_other(kind, post, service, predictor):
    noise = np.random.RandomState(0).randint(256, size=(1100, 1000), dtype=np.uint8)
    file = dicom(noise) if kind == "DICOM" else saved(noise, kind)
    assert len(file.getvalue()) > 2**20
    _, text = post(service, file.getvalue(), question=QUESTION)
    assert json.loads(text) == as_json(predictor.ask(QUESTION, file))


def test_attention_is_drawn_for_the_question_that_is_asked(service, predictor, image):
    for question in painted.QUESTIONS:
        status, jpeg = post_form(service, image, "/attention", question=question)
        attention = predictor.attention(question, io.BytesIO(image))
        wanted = draw_attention(resized(Image.open(io.BytesIO(image)), 768), attention)
        assert status == 200
        assert jpeg == saved(np.asarray(wanted), "JPEG", quality=90).getvalue()


def test_health_lists_the_risks_that_are_guaranteed(service, painted_run):
    promises = json.loads((painted_run / "metrics.json").read_text())["risk"]["promises"]
    kept = {risk: promise for risk, promise in promises.items() if promise["threshold"] is not None}
    risks = [{"risk": float(risk), "coverage": promise["coverage"]} for risk, promise in kept.items()]
    assert 0 < len(risks) < len(promises)
    status, text = request(service, "GET", "/health")
    assert status == 200
    assert json.loads(text) == {"status": "ok", "needs_image": True, "risks": risks}


@pytest.mark.parametrize("post", [post_body, post_form])
def test_bad_input_gets_a_clear_4xx(post, service, image):
    for body, options, code, cause in (
        (b"not an image", {}, 422, "cannot be read as an image"),
        (b"not an image", {"route": "/attention"}, 422, "cannot be read as an image"),
        (image[:60], {}, 422, "cannot be read as an image"),
        (b"", {}, 422, "needs the question's image, as a form's file or"),
        (image, {"question": ""}, 422, "question: Field required"),
        (image, {"question": "?"}, 422, "at least one word"),
        (image, {"risk": 5}, 422, "a fraction from 0 to 1"),
        (image, {"risk": "nan"}, 422, "a fraction from 0 to 1"),
        (image, {"risk": "low"}, 422, "risk: Input should be a valid number"),
        (image, {"min-confidence": 0.9}, 422, "min-confidence is not one of the fields"),
        (image, {"Risk": 0.1}, 422, "question, risk, min_confidence, choices"),
        (b"", {"image": "photo.jpg"}, 422, "needs the question's image, as a form's file or"),
        (image, {"choices": "red"}, 422, "2 to 100 different texts"),
        (bytes(20_000_001), {}, 413, "at most 20,000,000 bytes"),
    ):
        status, text = post(service, body, **{"question": QUESTION} | options)
        assert status == code
        assert cause in json.loads(text)["detail"]


def test_bad_requests_get_a_clear_4xx(service, image):
    for body, headers, code, cause in (
        (image, {"Host": "elsewhere.example"}, 400, b"Invalid host"),
        (image, {"Content-Type": "multipart/form-data"}, 400, b"Missing boundary"),
        (image, FORM, 400, b"Invalid multipart data"),
        (form_body([image, image]), FORM, 400, b"Too many files"),
        (form_body([image])[:-40], FORM, 422, b"image"),  # a form that is cut short
        (iter([bytes(1_000_000)] * 21), {}, 413, b"at most 20,000,000 bytes"),  # in chunks, of no stated length
    ):
        status, text = post_body(service, body, headers=headers, question=QUESTION)
        assert status == code
        assert cause in text


def test_a_small_file_of_very_many_pixels_is_refused_by_its_header(service):
    """Each file is cut short, so a refusal that names its size cannot have decoded it."""
    png = io.BytesIO()
    Image.new("1", (7300, 7300)).save(png, "PNG")
    tiff = image_files.tiff(np.zeros((7300, 7300), bool), compression="zlib")
    scan = dicom(np.zeros((8, 8), np.uint8), Rows=7300, Columns=7300)
    for file in (png.getvalue(), tiff, scan.getvalue()):
        for route in ("/ask", "/attention"):
            status, text = post_body(service, file[:-20], route, question=QUESTION)
            assert status == 422
            assert "7300 × 7300 is past the limit of 52,000,000 pixels" in json.loads(text)["detail"]


def test_a_small_file_of_very_deep_pixels_is_refused_by_its_header(service):
    tiles = iter([zlib.compress(bytes(400 * 400 * 32))] * 100)
    layout = {"shape": (4000, 4000, 4), "dtype": "float64", "tile": (400, 400), "photometric": "rgb"}
    tiff = image_files.tiff(tiles, compression="zlib", **layout)
    status, text = post_body(service, tiff, question=QUESTION)
    assert status == 422
    assert "past the limit of 416,000,000 bytes" in json.loads(text)["detail"]


@pytest.mark.parametrize("kind", ["idle", "in a body", "in a form"])
def test_stalled_clients_keep_nobody_out_and_leave_quietly(kind, service, image):
    state = service.server.server_state
    connect = {
        "idle": lambda: socket.create_connection(service.address),
        "in a body": lambda: begin_upload(service, "image/png", image),
        "in a form": lambda: begin_upload(service, FORM["Content-Type"], form_body([image])[:-20]),
    }[kind]
    with ExitStack() as connections:
        for _ in range(70):
            connections.enter_context(connect())
        wait_until(lambda: len(state.connections if kind == "idle" else state.tasks) >= 70)
        assert post_body(service, image, question=QUESTION)[0] == 200
        assert request(service, "GET", "/health")[0] == 200
    wait_until(lambda: not state.tasks)
    assert service.complaints == []


@pytest.mark.parametrize(
    "start",
    [
        b"",
        b"POST /ask HTTP/1.1\r\nHost: loc",
        b"POST /ask?question=what HTTP/1.1\r\nHost: localhost\r\nContent-Length: 500\r\n\r\nthe start",
    ],
    ids=["at once", "in the headers", "in the body"],
)
def test_a_client_that_goes_silent_is_disconnected(start, service, monkeypatch):
    monkeypatch.setattr(service.server.config.http, "max_silence", 0.05)
    with socket.create_connection(service.address, timeout=30) as connection:
        connection.sendall(start)
        assert connection.recv(1) == b""
    wait_until(lambda: not service.server.server_state.tasks)
    assert service.complaints == []


def test_a_client_may_wait_in_silence_for_a_slow_answer(service, image, monkeypatch):
    ask = Predictor.ask

    def ask_slowly(*arguments, **options):
        for connection in service.server.server_state.connections.copy():  # their time runs out while the model works
            connection.loop.call_soon_threadsafe(connection._on_silence)
        return ask(*arguments, **options)

    monkeypatch.setattr(Predictor, "ask", ask_slowly)
    assert post_body(service, image, question=QUESTION)[0] == 200


def test_the_service_listens_on_loopback_and_logs_no_question(service):
    assert service.server.config.host == "127.0.0.1"
    assert not service.server.config.access_log


def test_a_folder_that_holds_no_model_gets_a_message(tmp_path):
    with pytest.raises(SystemExit, match=f"error: .*{tmp_path}"), serving(tmp_path):
        pass


def test_a_model_that_takes_only_features_is_refused_at_the_start():
    with pytest.raises(SystemExit, match="trained on imported features"), serving(ROOT / "tests/formats/5/rmlvqa"):
        pass
