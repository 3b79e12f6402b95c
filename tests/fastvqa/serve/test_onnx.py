"""`export --onnx`, through ONNX Runtime itself."""

import io
import json
import re
import runpy
import zlib
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fastvqa import InputError, Predictor, api
from fastvqa.data.question import plain_word_pattern, words_of
from fastvqa.vision.images import open_image
from tests.support import ROOT, encoders, image_files, painted, python, tiny
from tests.support.backbones import OWN, save_backbone, shallow
from tests.support.vision_language import MODELS, save_model

onnxruntime = pytest.importorskip("onnxruntime")
PLAIN_WORD = re.compile(plain_word_pattern())

FORGIVEN = [f"Please, {painted.QUESTIONS[0]}", painted.QUESTIONS[0].replace("hat ", "aht "), "cafe\u0301 is it"]


@settings(max_examples=300)
@given(st.text() | st.text("aS's’ _-$é\u0301猫ก\u0e31İß²😀"))
def test_the_plain_pattern_finds_the_engine_s_words(text):
    assert PLAIN_WORD.findall(text.casefold().replace("’", "'")) == words_of(text)


@pytest.fixture(scope="module")
def exported(painted_run, tmp_path_factory):
    return api.export(painted_run, out=tmp_path_factory.mktemp("onnx") / "model", onnx=True)


@pytest.mark.slow
def test_the_example_answers_and_abstains_as_the_run_does(exported, painted_run, painted_source, tmp_path):
    model, run = runpy.run_path(str(ROOT / "examples/onnx_answer.py"))["Model"](exported), Predictor(painted_run)
    pictures = sorted(painted_source.glob("images/test*"))
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.open(pictures[0]).resize((400, 300)).save(tmp_path / "turned.jpg", exif=turned)
    Image.fromarray(np.dstack([Image.open(pictures[1]), np.full((30, 40), 240, np.uint8)])).save(tmp_path / "clear.png")
    Image.new("L", (9, 9)).save(tmp_path / "black.png")
    texts, outcomes = (
        [*painted.QUESTIONS, "WHAT colour’s it", "colour", "Wie spät 猫?", "is it a top bus or not", *FORGIVEN],
        set(),
    )
    for picture in [*pictures, *tmp_path.iterdir()]:
        for text in texts:
            for risk in (0.01, run.trained.fitted.risk.lowest_risk, 0.5):
                found, wanted = model.ask(text, picture, risk), run.ask(text, picture, risk=risk)
                assert (found["answer"], found["familiar"]) == (wanted.answer, wanted.familiar)
                assert found["confidence"] == pytest.approx(wanted.confidence, abs=1e-3)
                outcomes.add((wanted.abstained, wanted.familiar))
    assert outcomes == {(False, True), (True, True), (True, False)}


def test_the_example_reads_an_image_as_fastvqa_does_or_refuses_it():
    model = object.__new__(runpy.run_path(str(ROOT / "examples/onnx_answer.py"))["Model"])
    model.settings = {"side": 32, "draft_side": None, "resample": Image.Resampling.NEAREST}
    read = []
    for name, (make, _) in (image_files.READ | image_files.REFUSED).items():
        try:
            pixels = model.pixels(io.BytesIO(make()))
        except (ValueError, OSError):
            continue
        np.testing.assert_array_equal(pixels, open_image(io.BytesIO(make())), err_msg=name)
        read.append(name)
    assert read == ["half_clear.png", "one_frame.gif", "stereo.mpo"]


@pytest.mark.slow
def test_the_example_imports_neither_torch_nor_fastvqa(exported, painted_source):
    arguments = exported, painted_source / "images/test0.png", painted.QUESTIONS[0], "--risk", 0.5
    done = python("-X", "importtime", "examples/onnx_answer.py", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported and imported.isdisjoint({"torch", "fastvqa", "regex", "onnx"})
    assert json.loads(done.stdout)["answer"] in tiny.COLOURS


@pytest.mark.slow
def test_onnx_runtime_s_telemetry_stays_off(exported, run, painted_source, tmp_path):
    """It would keep a device's id and its events in the user's cache."""
    fresh = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": None, "ORT_DISABLE_TELEMETRY": None}
    (tmp_path / "home").mkdir()
    python("examples/onnx_answer.py", exported, painted_source / "images/test0.png", painted.QUESTIONS[0], **fresh)
    python("-m", "fastvqa.export", run, "--out", tmp_path / "e", "--onnx", **fresh)
    assert not list(tmp_path.glob("home/**/.onnxruntime"))


@pytest.mark.slow
def test_the_graph_names_no_file_of_this_machine(exported):
    graph = (exported / "model.onnx").read_bytes()
    assert b".py" not in graph and str(ROOT).encode() not in graph and str(exported.parent).encode() not in graph


def check(run, out, capsys, **classes):
    """The export holds itself to the run, on batches of several sizes."""
    api.export(run, out=out, onnx=True, **classes)
    assert "of val's questions" in capsys.readouterr().err
    return {each.name for each in onnxruntime.InferenceSession(out / "model.onnx").get_inputs()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--method baseline --calibration selector --preset paper",
        "--method focal --calibration vector",
        "--method adavqa --calibration temperature",
        "--method glen --rank 2 --calibration none",
        "--method glen --member rmlvqa",
    ],
)
def test_updn_goes_through_under_every_method(flags, data, tmp_path, capsys):
    tiny.train(data, tmp_path / "r", *flags.split())
    assert check(tmp_path / "r", tmp_path / "e", capsys) == {"words", "phrases", "image", "regions", "boxes", "counts"}


def feed_by_the_manual(folder, texts, regions):
    """For a model on imported features, from docs/reference/output.md alone."""
    known, stored = (json.loads((folder / name).read_text()) for name in ("vocabulary.json", "onnx.json"))
    numbers = {word: number for number, word in enumerate(known["words"], 2)}
    rows = [re.findall(stored["word_pattern"], text.casefold()) for text in texts]
    words = [[numbers.get(word, 1) for word in row[: stored["max_words"]]] for row in rows]
    phrases = [{*row, *map(" ".join, pairwise(["", *row, ""]))} for row in rows]

    def padded(arrays, value):
        table = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), value, arrays[0].dtype)
        for place, array in zip(table, arrays, strict=True):
            place[: len(array)] = array
        return table

    return {
        "words": padded([np.int64(row) for row in words], 0),
        "phrases": padded([np.int64([zlib.crc32(phrase.encode()) for phrase in row]) for row in phrases], -1),
        "image": np.arange(len(texts)),
        "regions": padded(regions, 0),
        "boxes": padded([np.zeros((len(own), 4), np.float32) for own in regions], 0),
        "counts": np.int64([len(own) for own in regions]),
    }


@pytest.mark.slow
def test_a_feed_by_the_manual_gives_the_answers_of_a_run_calibrated_under_a_shift(data, source, tmp_path):
    """Such a run has an offset for each answer, and the paper's preset reads only 14 words."""
    tiny.train(data, tmp_path / "first", "--preset", "paper", "--epochs", 6, "--lr", 0.02)
    api.calibrate(tmp_path / "first", split="test", out=tmp_path / "r")
    out, run = api.export(tmp_path / "r", out=tmp_path / "e", onnx=True), Predictor(tmp_path / "r")
    assert any(run.trained.scorer.calibration.logistic.offsets)
    texts = ["What colour is it?", "Which shape?", "Which shape?", "what " * 14 + "shape", "qzx " * 14 + "colour", "it"]
    regions = [np.load(source / f"features/val{number}.npy") for number in range(len(texts))]
    regions[1], regions[2] = regions[1][:1], 100 * regions[2]
    session, wanted = onnxruntime.InferenceSession(out / "model.onnx"), run.ask_many(texts, features=regions)
    assert wanted[0].familiar and not wanted[2].familiar
    for rows in (slice(None), slice(1, 2), slice(3, 5)):
        feed = feed_by_the_manual(out, texts[rows], regions[rows])
        for answer, (classes, chances, confidence, familiar, _) in zip(
            wanted[rows], zip(*session.run(None, feed), strict=True), strict=True
        ):
            assert [run.trained.vocabulary.answers[place] for place in classes] == [text for text, _ in answer.top]
            assert chances == pytest.approx([chance for _, chance in answer.top], abs=1e-3)
            assert confidence == pytest.approx(answer.confidence, abs=1e-3) and familiar == answer.familiar


@pytest.mark.slow
def test_a_memory_of_several_kinds_goes_through(data, tmp_path, capsys, monkeypatch):
    """A batch may have no question of some kind."""

    def keep(remembered, val):
        val.model.memory = remembered
        remembered.weight.fill_(3)

    monkeypatch.setattr("fastvqa.reliability.scorer.choose_retrieval_weight", keep)
    monkeypatch.setattr("fastvqa.reliability.retrieval._CAPACITY", 40)
    tiny.train(data, tmp_path / "r")
    check(tmp_path / "r", tmp_path / "e", capsys)
    assert len(Predictor(tmp_path / "e").trained.model.memory.kinds) == 2
    assert "with those of a retrieval head" in (tmp_path / "e/README.md").read_text()


ON_WORDS, ON_TOKENS = (
    ["pythia", "ban", "mcan", OWN],
    ["vilbert", "beit3", "bert", "lxmert", "visualbert", "siglip", "idefics3"],
)


def train_backbone(name, data, folder):
    model = (save_model if name in MODELS else save_backbone)(name, folder / "model")
    tiny.train(data, folder / "r", *shallow(model), "--epochs", 1, *["--freeze"] * (name in MODELS))
    return folder / "r"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ON_WORDS, *ON_TOKENS])
def test_another_backbone_goes_through(name, picture_data, tmp_path, capsys):
    inputs = check(train_backbone(name, picture_data, tmp_path), tmp_path / "e", capsys, backbone=OWN)
    assert inputs == {"words", "phrases", "image", "pixels", *["tokens"] * (name in ON_TOKENS)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["movie-mcan", "vilt", "blip"])
def test_a_backbone_that_cannot_is_refused_by_name(name, picture_data, tmp_path):
    run = train_backbone(name, picture_data, tmp_path)
    with pytest.raises(InputError, match=r"^ONNX cannot take rmlvqa on (movie-mcan|/.*/model), so export it without"):
        api.export(run, out=tmp_path / "e", onnx=True)
    assert not list(tmp_path.glob("e*"))


@pytest.mark.slow
def test_an_encoder_that_runs_through_transformers(source, pictures, tmp_path, capsys):
    encoders.save("swiglu", tmp_path / "tower")
    data = api.prepare(source, images=pictures, encoder=tmp_path / "tower", out=tmp_path / "data").path
    tiny.train(data, tmp_path / "r")
    assert "pixels" in check(tmp_path / "r", tmp_path / "e", capsys)


@pytest.mark.slow
def test_choices_without_pictures(tmp_path, capsys):
    random = np.random.RandomState(0)
    rows = [{"question": f"{word} {number}?", "answer": word} for number, word in enumerate(tiny.COLOURS * 100)]
    for row in rows:
        row["choices"] = json.dumps(random.permutation([*tiny.COLOURS, "grey"]).tolist())
    data = api.prepare(tiny.write_csv(tmp_path / "q.csv", rows), no_images=True, out=tmp_path / "data").path
    tiny.train(data, tmp_path / "r")
    assert check(tmp_path / "r", tmp_path / "e", capsys) == {"words", "phrases", "choices"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "wrong", "fault"),
    [
        ("asinh", lambda x: x, "has a confidence that is"),
        ("searchsorted", lambda _, x: x, "finds other inputs out-of-distribution"),
    ],
)
def test_a_planted_fault_is_caught(operator, wrong, fault, painted_run, tmp_path, monkeypatch):
    from fastvqa.serve.onnx_operators import TRANSLATIONS

    monkeypatch.setitem(TRANSLATIONS, next(key for key in TRANSLATIONS if operator in str(key)), wrong)
    with pytest.raises(InputError, match=f"the graph {fault}"):
        api.export(painted_run, out=tmp_path / "e", onnx=True)


@pytest.mark.slow
def test_a_gru_with_its_gates_in_torch_s_order_is_caught(painted_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fastvqa.serve.onnx_operators._TORCH_GATE_INDICES", {"GRU": [0, 1, 2]})
    with pytest.raises(InputError, match=r"the graph (gives other answers|has a confidence)"):
        api.export(painted_run, out=tmp_path / "e", onnx=True)
