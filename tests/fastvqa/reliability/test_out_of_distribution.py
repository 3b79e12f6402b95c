"""What a model says of pictures and wordings that are unlike training's, and whether it looks at all."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

from fastvqa import InputError, Predictor, api, predict, train
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.reliability.phrases import phrase_table
from fastvqa.report.findings import verdict
from fastvqa.runs import finishing
from tests.support import RELEASED_FOLDERS, shared, tiny
from tests.support.backbones import save_backbone
from tests.support.tasks import QUICK, prepared, vqa_rad, yes_or_no
from tests.support.vision_language import save_model

ASKED = "Is it broken?"


@pytest.fixture(scope="module")
def sure_run(tmp_path_factory):
    """It is nearly always right, and answers nearly everything at a risk of 0.1."""
    folder = tmp_path_factory.mktemp("sure")
    data = yes_or_no(folder, {"train": 400, "val": 300, "test": 300}, yes=0.5, signal=3)
    api.train(data, folder / "run", epochs=4, **QUICK)
    return folder / "run"


def familiar_features():
    return np.float32([[3, 0.5, -1, 0.3, 1, -0.6, 0.2, 1.2]])


def test_its_own_test_is_familiar_and_answered(sure_run):
    test = json.loads((sure_run / "metrics.json").read_text())["splits"]["test"]
    assert test["unfamiliar"] < 0.02 and test["at_risk"]["0.1"]["coverage"] > 0.97
    answer = Predictor(sure_run, "cpu").ask(ASKED, features=familiar_features(), risk=0.1)
    assert (answer.answer, answer.familiar, answer.note) == ("yes", True, "") and answer.confidence > 0.9


@pytest.mark.parametrize(
    ("question", "features", "cause"),
    [
        (ASKED, familiar_features() * 6, "The image is unlike"),
        (ASKED, familiar_features() + np.float32([0, 0, 0, 0, 0, 0, 0, 12]), "The image is unlike"),
        ("Is it a banana?", familiar_features(), 'The words "a", "banana" are new'),
        ("Broken is it?", familiar_features(), 'The wording "broken is" is new'),
    ],
)
def test_an_unfamiliar_input_is_a_guess_and_never_answered_under_a_risk(sure_run, question, features, cause):
    predictor = Predictor(sure_run, "cpu")
    guess, refusal = (predictor.ask(question, features=features, risk=risk) for risk in (None, 1))
    assert guess.answer and not guess.familiar and guess.confidence <= 0.5 and cause in guess.note
    assert refusal.abstained and refusal.note == guess.note


def test_one_long_question_does_not_pad_all_the_others(sure_run, monkeypatch):
    long_text = "Is it " + "".join(map(chr, range(0x4E00, 0x4E00 + 1900)))
    texts = [ASKED, *(f"Is it {'broken ' * (number % 3)}{number}?" for number in range(600)), long_text, ASKED]
    predictor = Predictor(sure_run, "cpu")
    measure = OutOfDistributionDetector.wording_distance
    sizes = []

    def measure_and_note_size(detector, phrases):
        sizes.append(phrases.numel())
        return measure(detector, phrases)

    monkeypatch.setattr(OutOfDistributionDetector, "wording_distance", measure_and_note_size)
    predictor.ask_many(texts, features=familiar_features())
    assert sum(sizes) < 600_000  # padded to the longest, they would be 2.3 million

    detector = predictor.trained.scorer.familiarity
    words = Questions.of(Question(0, "", text) for text in ["?", *texts]).words
    encoded = detector.encode_texts(words, torch.zeros(len(words), dtype=torch.bool))
    torch.testing.assert_close(encoded.distance, measure(detector, phrase_table(words)))


def test_the_papers_calibrators_keep_their_confidence(sure_run, tmp_path):
    api.calibrate(sure_run, calibration="temperature", out=tmp_path / "t")
    answer = Predictor(tmp_path / "t", "cpu").ask(ASKED, features=familiar_features() * 6, risk=0.5)
    assert answer.abstained and not answer.familiar and answer.confidence > 0.9


@pytest.mark.parametrize("scale", [8, 0.01])
def test_features_of_another_kind_are_unfamiliar_in_every_output(tmp_path, capsys, scale, monkeypatch):
    monkeypatch.setattr(finishing, "write_report", lambda path, *_: path.touch())

    def data(name, size, scale):
        random = np.random.default_rng(size)
        features = {f"p{n}": scale * random.normal(size=(1, 32)) for n in range(size)}
        return prepared(tmp_path / name, {name: [(ASKED, "ab"[n % 2], f"p{n}") for n in range(size)]}, features)

    run, other = tmp_path / "run", data("test", 30, scale)
    api.train(data("train", 200, 1), run, epochs=1, **QUICK)
    with pytest.raises(InputError, match="another kind of features"):
        api.evaluate(run, data=other)
    vouched = {"features": tmp_path / "test/features", "features_name": "imported features"}
    other = api.prepare(split={"test": tmp_path / "test/test.csv"}, out=tmp_path / "vouched", **vouched).path
    assert api.evaluate(run, data=other).metrics["splits"]["test"]["unfamiliar"] == 1
    for name in ("a.csv", "a.json"):
        predict.main([str(run), "--data", str(other), "--split", "test", "--risk", "1", "--out", str(tmp_path / name)])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert {(row["familiar"], row["answer"], row["note"][:11]) for row in csv.DictReader(file)} == {
            ("False", "", "The image i")
        }
    assert {(row["familiar"], row["answer"]) for row in json.loads((tmp_path / "a.json").read_text())} == {
        (False, None)
    }
    one = "--question", ASKED, "--features", tmp_path / "test/features/p0.npy"
    assert tiny.printed_json(predict, capsys, run, *one)["familiar"] is False


def test_calibrating_on_a_new_kind_makes_it_familiar(sure_run, tmp_path):
    random = np.random.default_rng(1)
    features = {f"p{n}": familiar_features() * 6 + random.normal(size=(1, 8)) for n in range(80)}
    data = prepared(tmp_path, {"val": [("Is it cracked?", "yes", name) for name in features]}, features)
    assert api.evaluate(sure_run, data=data).metrics["splits"]["val"]["unfamiliar"] == 1
    assert api.calibrate(sure_run, data=data, out=tmp_path / "new")["splits"]["val"]["unfamiliar"] == 0


@pytest.mark.parametrize("strays", [1, 2])
def test_a_stray_row_does_not_widen_the_limits(strays):
    guard = OutOfDistributionDetector.of(torch.randn(50, 8), Questions.of([Question(0, "", ASKED)]), 1)
    usual = torch.stack([torch.linspace(10, 20, 50), *torch.zeros(3, 50)], 1)
    guard.set_training_limits(usual, 50, Questions.of([Question(0, "", ASKED)]), 1)
    guard.widen_limits(torch.cat([usual, torch.tensor([[900.0, 1, 50, 1]] * strays)]), 50)
    assert guard(torch.tensor([[20, 0, 1, 0], [60, 0.3, 3, 0.3]])).tolist() == [[True] * 4, [False] * 4]


def test_a_fixed_instruction_does_not_hide_a_new_question():
    instruction = (
        " Look at the picture carefully and answer with a single word, without any explanation of your choice."
    )
    train = Questions.of([Question(0, "", f"Is this {thing}?{instruction}") for thing in ("a ct", "an mri", "old")])
    guard = OutOfDistributionDetector.of(torch.randn(50, 8), train, 1)
    known, new = guard.wording_distance(
        phrase_table(
            Questions.of(Question(0, "", f"Is this a {thing}?{instruction}") for thing in ("ct", "banana")).words
        )
    )
    assert known == 0 and new > 0.3


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_stored_run_answers_as_before_and_calibrate_gives_it_the_guard(version, tmp_path):
    folder = RELEASED_FOLDERS / version
    api.calibrate(folder / "rmlvqa", data=folder / "data", out=tmp_path / "new")
    before, after = (Predictor(run, "cpu") for run in (folder / "rmlvqa", tmp_path / "new"))
    strange = {"question": "Which shape?", "features": np.full((3, 8), 30, np.float32)}
    assert before.ask(**strange).familiar and not after.ask(**strange).familiar


@pytest.fixture(scope="module")
def scans(encoder, tmp_path_factory):
    """Grey blobs on black."""
    folder, random, rows = tmp_path_factory.mktemp("scans"), np.random.default_rng(0), []
    y, x = np.mgrid[:32, :32]
    for number in range(130):
        radius, (row, column) = random.uniform(6, 12), random.uniform(12, 20, 2)
        blob = random.uniform(120, 250) * np.exp(-((y - row) ** 2 + (x - column) ** 2) / radius**2)
        Image.fromarray((blob + random.uniform(0, 4, blob.shape)).astype(np.uint8)).save(folder / f"{number}.png")
        rows.append({"image": number, "question": "Which shape?", "answer": "ball" if radius > 9 else "cube"})
    table = tiny.write_csv(folder / "questions.csv", rows[:120])
    return api.prepare(table, images=folder, encoder=encoder, out=folder / "data").path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["updn", "mcan", "beit3", "vilt", "siglip", "siglip --freeze"])
def test_every_kind_of_backbone_knows_noise_and_colour_from_its_scans(name, scans, tmp_path, monkeypatch):
    monkeypatch.setattr(finishing, "write_report", lambda path, *_: path.touch())
    name, *flags = name.split()
    backbone = (save_model if name == "siglip" else save_backbone)(name, tmp_path / "model")
    tiny.train(scans, tmp_path / "r", "--backbone", backbone, *flags, "--epochs", 1)
    predictor, noise = Predictor(tmp_path / "r", "cpu"), np.random.default_rng(0).integers(256, size=(32, 32, 3))
    strange = [noise.astype(np.uint8), Image.new("RGB", (32, 32), "orange")]
    own = [scans.parent / f"{number}.png" for number in range(120, 130)]
    answers = predictor.ask_many(["Which shape?"] * 12, strange + own)
    assert [answer.familiar for answer in answers[:2]] == [False] * 2 and sum(a.familiar for a in answers[2:]) >= 9


@pytest.mark.slow
def test_vqa_med_s_wordings_tell_its_questions_from_others(tmp_path):
    data = api.prepare(shared("data/vqa-med-2019"), answer_separator="#", no_images=True, out=tmp_path / "med")
    metrics = api.train(data, tmp_path / "r", method="baseline", epochs=1, min_answer_count=20, **QUICK).metrics
    assert metrics["splits"]["test"]["unfamiliar"] <= 0.03
    predictor = Predictor(tmp_path / "r", "cpu")
    elsewhere = ["is this a banana?", "is the patient going to die?", "what is behind the sofa?"]
    assert not any(answer.familiar for answer in predictor.ask_many(elsewhere))
    records = json.loads(shared("data/vqa-rad/VQA_RAD Dataset Public.json").read_text())
    free = [record["question"] for record in records if record["phrase_type"].startswith("test")]
    # These could be answered at all. `bench.unfamiliar` counts those that are, with the pictures.
    assert sum(answer.familiar for answer in predictor.ask_many(free)) <= len(free) / 10


@pytest.mark.slow
def test_vqa_rad_s_free_wordings_are_familiar_and_its_blindness_is_said(tmp_path):
    metrics = api.train(vqa_rad(tmp_path, 315), tmp_path / "r", method="baseline", epochs=4, **QUICK).metrics
    assert metrics["splits"]["test"]["unfamiliar"] <= 0.05
    assert "mostly answers from the question alone" in (tmp_path / "r/report.html").read_text()


def test_the_console_and_the_report_open_with_three_findings(sure_run, capsys):
    train.main(["--out", str(sure_run), "--resume"])
    _, first, second, third, *_ = (" ".join(block.split()) for block in capsys.readouterr().out.split("\n\n"))
    assert first.startswith("How accurate is it?") and "On the 300 questions of test, the model's accuracy is" in first
    assert second.startswith("Does it use the images? Yes It uses the images")
    assert third.startswith("What can be guaranteed?") and "An error rate of at most 5% can be guaranteed" in third
    page = (sure_run / "report.html").read_text()
    assert page.index("It uses the images") < page.index("<table")


def test_a_model_that_ignores_the_pictures_is_said_to(tmp_path):
    random = np.random.default_rng(0)
    features = {f"p{n}": random.normal(size=(1, 8)) for n in range(400)}
    rows = [(f"Is it {'red' if n % 2 else 'blue'}?", "ab"[n % 2] if n % 10 else "c", f"p{n}") for n in range(400)]
    data = prepared(tmp_path, {"train": rows[:300], "test": rows[300:]}, features)
    metrics = api.train(data, tmp_path / "r", method="baseline", epochs=3, **QUICK).metrics
    test = metrics["splits"]["test"]
    assert (test["accuracy"], test["accuracy_shuffled_pictures"], test["accuracy_rare"]) == (0.9, 0.9, 0)
    assert test["questions_by_question_type"] == {"is it blue": 50, "is it red": 50}
    assert "mostly answers from the question alone" in verdict(metrics)[1]


def test_the_report_links_to_the_pictures_and_holds_copies_only_when_asked(picture_data, pictures, tmp_path):
    tiny.train(picture_data, tmp_path / "r", "--epochs", 1)
    page = (tmp_path / "r/report.html").read_text()
    assert "image/jpeg" not in page and f'<img src="{pictures.as_uri()}/' in page and "<rect" in page
    api.evaluate(tmp_path / "r", report=tmp_path / "copies.html", embed_pictures=True)
    copies = (tmp_path / "copies.html").read_text()
    assert copies.count("data:image/jpeg") == page.count('<img src="file:') and "file:/" not in copies
    with pytest.raises(InputError, match="give it one RUN and --report"):
        api.evaluate(tmp_path / "r", embed_pictures=True)
