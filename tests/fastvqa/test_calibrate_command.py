"""`python -m fastvqa.calibrate`, for runs and for other models' predictions."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

from fastvqa import Calibrator, InputError, Predictor, api, calibrate, evaluate
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability import encoded, prior
from fastvqa.reliability.calibration import ValContext
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs import encoded_val
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from tests.support import RELEASED_FOLDERS, tiny

FORMAT_1 = RELEASED_FOLDERS / "1"
KINDS = ["correctness", "none", "temperature", "vector", "selector"]


def load(run, **options):
    return TrainedModel.load(RunFolder(run), torch.device("cpu"), **options)


def refit(trained, data, val, kind, rank=None, scratch=None):
    changes = {} if rank is None else {"rank": rank}
    trained.model.settings = trained.model.settings.replace(calibration=kind, **changes)
    origin = ValContext(data.split("train"), may_be_shifted=list(val) != data.split("val"))
    trained.fit(val, data.store, origin, factorise=rank is not None, scratch=scratch)
    return trained


def ask(trained, data, split="test", **options):
    dataset = open_data(data)
    return trained.predict(dataset.split(split), dataset.store, **options)


@pytest.fixture(scope="module")
def glen_run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "glen"
    tiny.train(data, out, "--method", "glen", "--member", "rmlvqa", "--members", 2, "--rank", 2, "--lr", 0.02)
    return out


def test_calibrating_again_changes_nothing_and_leaves_the_run(run, tmp_path, capsys):
    before = tiny.snapshot(run)
    metrics = tiny.printed_json(calibrate, capsys, run, "--out", tmp_path / "new", "--device", "cpu")
    assert metrics == json.loads((run / "metrics.json").read_text()) and tiny.snapshot(run) == before
    for out in (run, tmp_path / "new"):
        with pytest.raises(InputError, match="already exists"):
            api.calibrate(run, out=out)


def test_a_rank_can_be_raised_as_well_as_lowered(glen_run, data, tmp_path):
    assert api.calibrate(glen_run, out=tmp_path / "kept", calibration="none", device="cpu")["rank"] == 2
    assert api.calibrate(tmp_path / "kept", out=tmp_path / "full", rank=5, device="cpu")["rank"] == 5
    dense = refit(load(glen_run, dense=True), open_data(data), open_data(data).split("val"), "none")
    full, low = (ask(load(tmp_path / name), data).confidence for name in ("full", "kept"))
    assert full == pytest.approx(ask(dense, data).confidence, abs=1e-3) and full != pytest.approx(low, abs=1e-2)
    with pytest.raises(InputError, match="above the last layer's full rank of 5"):
        api.calibrate(glen_run, out=tmp_path / "never", rank=6)
    assert not (tmp_path / "never").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_the_testing_pictures_shape_no_answer_and_no_order(glen_run, data, kind):
    dataset = open_data(data)
    val = dataset.split("val") + dataset.split("test")
    kept = selection_mask(val, 0.5 if kind in ("vector", "selector") else 0.25)
    relabelled = Questions.of([q if keep else q._replace(answers=("red",)) for q, keep in zip(val, kept, strict=True)])
    first, second = (refit(load(glen_run, dense=True), dataset, questions, kind, 0) for questions in (val, relabelled))
    assert first.fitted.trials == second.fitted.trials and first.fitted.risk != second.fitted.risk
    first, second = ask(first, data, "train"), ask(second, data, "train")
    assert first.answers == second.answers and (first.risk_score.argsort() == second.risk_score.argsort()).all()


@pytest.mark.parametrize("kind", ["correctness", "vector"])
def test_val_in_many_chunks_on_disk_gives_the_same_fit(glen_run, data, kind, monkeypatch, tmp_path):
    dataset = open_data(data)
    val = dataset.split("val") + dataset.split("test")
    whole = refit(load(glen_run), dataset, val, kind)
    monkeypatch.setattr(encoded, "CHUNK_NUMBERS", 1)
    monkeypatch.setattr(encoded_val, "_MAX_BYTES_IN_MEMORY", 1)
    monkeypatch.setattr(encoded, "_CACHED_CHUNKS", 0)
    chunked = refit(load(glen_run), dataset, val[::-1], kind, scratch=tmp_path)
    assert chunked.fitted.risk.questions == len(val) and not list(tmp_path.iterdir())
    assert ask(chunked, data).confidence == pytest.approx(ask(whole, data).confidence, abs=5e-3)
    torch.testing.assert_close(chunked.scorer.prior, whole.scorer.prior, atol=5e-3, rtol=0)


def fresh_data(source, folder, split, change=lambda row: row):
    with (source / f"{split}.csv").open() as file:
        table = tiny.write_csv(folder / "labelled.csv", [change(row) for row in csv.DictReader(file)])
    tiny.prepare(table, "--features", source / "features", "--out", folder / "fresh")
    return folder / "fresh"


def test_fresh_labels_from_a_shifted_place_lower_the_confidence(run, source, data, tmp_path, capsys):
    shifted = fresh_data(
        source, tmp_path, "test", lambda row: row | {"answer": "pink"} if "colour" in row["question"] else row
    )
    metrics = api.calibrate(run, out=tmp_path / "new", data=shifted, device="cpu")
    split = metrics["splits"]["train"]
    assert split["fitted"] and split["questions"] == 27
    assert split["uncalibrated"]["mean_confidence"] > split["accuracy"] + 0.25
    assert split["mean_confidence"] == pytest.approx(split["accuracy"], abs=0.05) and split["accuracy"] < 0.5
    assert ask(load(tmp_path / "new"), data).answers == ask(load(run), data).answers
    assert tiny.printed_json(evaluate, capsys, tmp_path / "new", "--device", "cpu") == metrics


def test_what_cannot_be_calibrated(run, source, tmp_path):
    for options, message in [
        ({"split": "train"}, "was trained on that split"),
        ({"data": fresh_data(source, tmp_path, "train")}, "on all 61 of the questions"),
        ({"split": "other"}, "no split 'other'"),
        ({"rank": 2}, "applies only to --method glen"),
        ({"calibration": "platt"}, "must be one of correctness"),
        ({"predictions": "p.json"}, "either a RUN folder"),
    ]:
        with pytest.raises(InputError, match=message):
            api.calibrate(run, out=tmp_path / "new", **options)
        assert not (tmp_path / "new").exists()


def test_a_corrected_prior_promises_nothing(run, data):
    with pytest.raises(InputError, match="tested on uncorrected answers"):
        ask(load(run), data, prior="uniform", risk=0.3)
    with pytest.raises(InputError, match="tested on uncorrected answers"):
        api.evaluate(run, prior="estimate", risk=0.3)
    metrics = api.evaluate(run, prior="uniform").metrics
    assert metrics["risk"] is None and not {"at_risk", "phi"} & metrics["splits"]["test"].keys()
    carried = prior.carry_confidence(*torch.tensor([[0.6, 0.6, 0.9], [0.9, 0.9, 0.8], [0.9, 0.6, 0.6]]))
    assert carried.tolist() == pytest.approx([0.6, 0.4, 0.8])


def test_a_split_under_a_risk_is_its_questions_one_by_one(run, data, source, capsys):
    predictor, risk = Predictor(run, "cpu"), 0.5
    questions, predictions = open_data(data).split("test"), ask(predictor.trained, data, risk=risk)
    alone = [
        predictor.ask(q.text, features=source / "features" / f"{q.id.split('-')[0]}.npy", risk=risk) for q in questions
    ]
    assert [not answer.abstained for answer in alone] == predictions.answered.tolist() and predictions.answered.any()
    shown = tiny.printed_json(evaluate, capsys, run, "--risk", risk)["splits"]["test"]["at_risk"]
    errors = 1 - predictions.outcomes(questions).score[predictions.answered]
    assert shown == {"0.5": {"coverage": predictions.answered.mean(), "risk": pytest.approx(errors.mean())}}
    evaluate.main([str(run), "--risk", "0.01"])
    assert "cannot support a risk of 0.01" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["rmlvqa", "glen"])
def test_a_run_of_format_1_promises_nothing_until_it_is_calibrated(name, tmp_path):
    old, data = shutil.copytree(FORMAT_1 / name, tmp_path / "old"), FORMAT_1 / "data"
    with pytest.raises(InputError, match=r"python -m fastvqa\.calibrate RUN --out"):
        ask(load(old), data, risk=0.5)
    metrics = api.calibrate(old, out=tmp_path / "new", data=data, device="cpu")
    new = load(tmp_path / "new")
    assert metrics["calibration"] == {"rmlvqa": "correctness", "glen": "selector"}[name]  # the Selector was chosen
    assert ask(new, data, risk=0.5).answers == ask(load(old), data).answers


def test_the_bound_pays_for_a_rank_that_all_of_val_chose(tmp_path):
    """With five ranks to choose from, each may break the promise a fifth as often, and so less can be promised."""
    lowest = {}
    for pays in (True, False):
        trained, data = load(FORMAT_1 / "glen"), open_data(FORMAT_1 / "data")
        assert trained.fitted.rank_chosen_on == (trained.fitted.val, 5)
        trained.fitted.rank_chosen_on = trained.fitted.rank_chosen_on if pays else None
        lowest[pays] = refit(trained, data, data.split("val"), "none").fitted.risk.lowest_risk
    assert lowest[False] + 0.05 < lowest[True]


def other_model(folder, name, count, column):
    """Two questions a picture. Its log-odds are three times too large, and 2 too high."""
    random = np.random.default_rng(count)
    chance = random.uniform(0.3, 1, count)
    confidence, is_right = expit(3 * logit(chance) + 2), random.random(count) < chance
    stated = np.log(confidence) if column == "logprob" else confidence
    truths = [
        {"question_id": n, "image": f"{name}{n // 2}.jpg", "question": "Why?", "answer": "so"} for n in range(count)
    ]
    guesses = [{"question_id": n, "answer": "so" if is_right[n] else "no", column: stated[n]} for n in range(count)]
    files = tiny.write_csv(folder / f"{name}-guesses.csv", guesses), tiny.write_csv(folder / f"{name}.csv", truths)
    return ["--predictions", files[0], "--annotations", files[1]], chance, confidence


@pytest.mark.parametrize("column", ["confidence", "logprob"])
def test_any_model_s_answers(tmp_path, capsys, column):
    (val, _, _), (test, chance, confidence) = (
        other_model(tmp_path, *pair, column) for pair in (("a", 2000), ("b", 3000))
    )
    path = tmp_path / "calibrator.json"
    calibrate.main([*map(str, val), "--out", str(path)])
    assert "The lowest rate that can be guaranteed" in " ".join(capsys.readouterr().out.split())
    shown = tiny.printed_json(evaluate, capsys, *test, "--calibrator", path, "--risk", 0.2)
    assert shown["ece"] < 0.04 and shown["uncalibrated"]["ece"] > 0.15 and not shown["fitted"]
    assert shown["auc"] == pytest.approx(shown["uncalibrated"]["auc"], abs=1e-3)
    calibrator = Calibrator.load(path)
    passes = calibrator.promise(0.2).passes(calibrator.confidence(confidence))
    assert passes.mean() == shown["at_risk"]["0.2"]["coverage"] > 0.3 and 1 - chance[passes].mean() <= 0.2
    assert calibrator.risk.pictures == 1000 and 0 <= calibrator.confidence([0, 1])[0] < calibrator.confidence(1)[0] < 1


def test_what_other_models_answers_cannot_do(tmp_path):
    (_, predictions, _, annotations), _, _ = other_model(tmp_path, "a", 10, "confidence")
    files, path = {"predictions": predictions, "annotations": annotations}, tmp_path / "c.json"
    bare = tiny.write_csv(tmp_path / "bare.csv", [{"question_id": 0, "answer": "so"}])
    with pytest.raises(InputError, match="have no confidence"):
        api.calibrate(predictions=bare, annotations=annotations, out=path)
    with pytest.raises(InputError, match="--risk needs a --calibrator"):
        api.evaluate(**files, risk=0.1)
    assert api.calibrate(**files, out=path)["fitted"]
    with pytest.raises(InputError, match="already exists"):
        api.calibrate(**files, out=path)
    stored = json.loads(path.read_text())
    for damaged, message in [
        ([], "not a calibrator"),
        (stored | {"format": 9}, "format 9"),
        (stored | {"risk": {}}, "damaged"),
    ]:
        path.write_text(json.dumps(damaged))
        with pytest.raises(InputError, match=message):
            api.evaluate(**files, calibrator=path)
