"""Tasks on which a softmax's confidence, a threshold read off val, or a rank chosen on val goes wrong."""

import numpy as np
import pytest
import torch
from torch import nn

import fastvqa
from fastvqa import Predictor, api, predict
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability import metrics
from fastvqa.reliability.calibration.unanswerable import unanswerable_fraction
from tests.support.tasks import QUICK, prepared, vqa_rad, yes_or_no


def train(data, out, **settings):
    return api.train(data=data, out=out, **QUICK | settings).metrics


def answers(run, data, **options):
    dataset = open_data(data)
    predictions = Predictor(run, "cpu").trained.predict(dataset.split("test"), dataset.store, **options)
    return predictions, predictions.outcomes(dataset.split("test"))


@pytest.mark.parametrize("method", ["baseline", "rmlvqa", pytest.param("glen", marks=pytest.mark.slow)])
def test_answers_outside_the_vocabulary_lower_the_confidence(tmp_path, method):
    random = np.random.default_rng(0)
    wordings = {"What colour?": "red", "Which shape?": "ball", "How many?": "2", "Who made it?": "Ada"}
    rows = [(q, a if random.random() < 0.6 else f"rare {n} {a}") for n in range(250) for q, a in wordings.items()]
    data = prepared(tmp_path, {"train": rows[:600], "test": rows[600:]})
    test = train(data, tmp_path / "r", method=method, epochs=8)["splits"]["test"]
    assert test["accuracy"] == pytest.approx(0.6, abs=0.05) and test["ece"] < 0.1
    predictions, _ = answers(tmp_path / "r", data, top=5)
    assert (predictions.probabilities[:, 0] == predictions.confidence).all()
    assert (np.diff(predictions.probabilities) <= 0).all() and (predictions.probabilities.sum(1) < 0.8).all()
    scaled = api.calibrate(tmp_path / "r", out=tmp_path / "t", calibration="temperature", device="cpu")
    assert scaled["splits"]["test"]["ece"] > 0.25


def test_an_answer_that_one_picture_alone_has_counts_as_unseen():
    asked = [("a", "yes"), ("b", "yes"), ("c", "yes"), ("c", "liver"), ("c", "liver"), ("d", "lung"), ("e", "lung")]
    train = Questions.of([Question(index, image, "what", (answer,)) for index, (image, answer) in enumerate(asked)])
    shares = [unanswerable_fraction(train, Vocabulary.build(train, [], count), count) for count in (1, 2)]
    assert shares == pytest.approx([2 / 7, 4 / 7])


def test_rmlvqa_ranks_skewed_yes_or_no_answers_as_the_baseline_does(tmp_path):
    data = yes_or_no(tmp_path, {"train": 500, "test": 500}, yes=0.8, signal=0.8)
    baseline, rmlvqa = (train(data, tmp_path / m, method=m, epochs=8)["splits"]["test"] for m in ("baseline", "rmlvqa"))
    assert rmlvqa["auc"] < baseline["auc"] + 0.03 and rmlvqa["auc"] < 0.6 * (1 - rmlvqa["accuracy"])
    assert rmlvqa["uncalibrated"]["auc"] > 1.5 * rmlvqa["auc"]


@pytest.mark.parametrize("method", ["baseline", "rmlvqa"])
def test_twelve_right_answers_do_not_justify_certainty(tmp_path, method):
    data = yes_or_no(tmp_path, {"train": 200, "val": 12, "test": 200}, yes=0.5, signal=1, val_signal=4)
    assert train(data, tmp_path / "r", method=method, epochs=8)["splits"]["val"]["accuracy"] == 1
    predictions, outcomes = answers(tmp_path / "r", data, risk=0.1)
    assert (outcomes.correct == 0).sum() > 10 and predictions.confidence.max() < 0.97
    assert not predictions.answered.any() and "12 questions cannot support" in predictions.note(0)


@pytest.fixture(scope="module")
def away(tmp_path_factory):
    """So many questions that val and test both show the answer which the model seldom gives."""
    return yes_or_no(tmp_path_factory.mktemp("away"), {"val": 4000, "test": 6000}, yes=0.9, signal=0.8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["baseline", "rmlvqa"])
def test_under_a_reversed_prior_the_confidence_learns_which_answer_to_trust(away, tmp_path, method):
    home = yes_or_no(tmp_path / "home", {"train": 400}, yes=0.2, signal=0.8)
    train(home, tmp_path / "r", method=method, epochs=8)
    assert not Predictor(tmp_path / "r", "cpu").trained.scorer.calibration.logistic.offsets
    test = api.calibrate(tmp_path / "r", out=tmp_path / "new", data=away, device="cpu")["splits"]["test"]
    predictions, outcomes = answers(tmp_path / "new", away)
    said_yes = np.array(predictions.answers) == "yes"
    gap = predictions.confidence - outcomes.correct
    assert abs(gap[said_yes].mean()) < 0.15 and abs(gap[~said_yes].mean()) < 0.1  # the baseline seldom says yes
    assert test["ece"] < 0.1


def test_flipped_labels_support_no_low_risk(tmp_path, capsys):
    data = yes_or_no(tmp_path, {"train": 400, "val": 150, "test": 150}, yes=0.5, signal=3, flipped=0.25)
    bound = train(data, tmp_path / "r", method="baseline", epochs=4)["risk"]
    assert not answers(tmp_path / "r", data, risk=0.1)[0].answered.any()
    assert 0.25 < bound["lowest"] < 0.45 and bound["promises"]["0.5"]["coverage"] == 1
    asked = "--features", tmp_path / "features/test0.npy", "--question", "Is it broken?", "--risk", 0.1
    capsys.readouterr()
    predict.main([str(argument) for argument in (tmp_path / "r", *asked)])
    printed = capsys.readouterr().out
    assert printed.startswith("no answer") and f"the lowest that it supports is {bound['lowest']:g}" in printed
    assert (
        "Only more labelled questions can show" in printed
        and "<h2>Risk guarantees</h2>" in (tmp_path / "r/report.html").read_text()
    )


def test_a_question_in_another_language_is_a_guess(run, source):
    predictor, features = Predictor(run, "cpu"), source / "features/test0.npy"
    assert not predictor.ask("Which shape?", features=features, risk=1).abstained
    assert predictor.ask("Which 形状?", features=features).note == 'The words "形", "状" are new to the model.'
    guess = predictor.ask("这是什么形状？", features=features)
    assert guess.answer and guess.confidence == 1 / 5 and "knows no word" in guess.note
    for risk in (0.3, 1):
        refusal = predictor.ask("这是什么形状？", features=features, risk=risk)
        assert refusal.answer is None and "knows no word" in refusal.note


def test_glen_ensemble_fits_its_temperature_on_logits():
    # One label in 131 lies 240 below the best logit, so that 240 / T = log 130.
    model = nn.Sequential(nn.Identity(), nn.Linear(2, 2, bias=False))
    nn.init.eye_(model[1].weight)
    val = [(torch.tensor([[240.0, 0]]).expand(131, 2), torch.tensor([0] * 130 + [1]))]
    assert fastvqa.glen_ensemble([model], "1", val).temperature.item() == pytest.approx(49.3, abs=0.02)


@pytest.mark.slow
def test_the_promise_on_vqa_rad_split_by_image(tmp_path):
    data, errors, coverages = vqa_rad(tmp_path, 315), [], []
    for seed in range(3):
        train(data, tmp_path / str(seed), method="baseline", seed=seed, epochs=4, holdout=0.3, width=32)
        for risk in (0.05, 0.1, 0.3, 0.6, 0.65, 0.7, 0.9):
            predictions, outcomes = answers(tmp_path / str(seed), data, risk=risk)
            assert (1 - outcomes.score[predictions.answered]).sum() <= risk * predictions.answered.sum()
            coverages.append(predictions.answered.mean())
        assert any(0.2 < coverage < 0.9 for coverage in coverages[-7:]), "no risk was answered selectively"
        errors.append(metrics.ece(predictions.confidence, outcomes.correct))
    assert np.mean(errors) < 0.1


@pytest.mark.slow
def test_glen_on_sixty_images_stays_dense_and_loses_accuracy_only_at_a_low_rank(tmp_path):
    data = vqa_rad(tmp_path, 60)
    # So small a val may keep the first epoch, whose one answer to everything survives any rank.
    # The retrieval head does not pass through the last layer, and so would hide the rank too.
    settings = {"method": "glen", "factorise": False, "epochs": 12, "keep": "last", "memory": False}
    dense = train(data, tmp_path / "dense", **settings)["splits"]["test"]
    full = QUICK["width"]
    runs = {r: api.calibrate(tmp_path / "dense", out=tmp_path / str(r), rank=r, device="cpu") for r in (0, 1, full)}
    assert [run["rank"] for run in runs.values()] == [None, 1, full]  # a layer so narrow has no rank to spare
    accuracy = {rank: run["splits"]["test"]["accuracy"] for rank, run in runs.items()}
    assert accuracy[0] == dense["accuracy"]
    assert accuracy[full] == pytest.approx(dense["accuracy"], abs=0.005)
    assert accuracy[1] < accuracy[full] - 0.05
