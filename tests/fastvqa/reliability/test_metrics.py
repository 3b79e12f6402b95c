import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastvqa import api
from fastvqa.data import answers
from fastvqa.data.question import Question, words_of
from fastvqa.data.questions import Questions
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.ingest.matched_predictions import read_predictions
from fastvqa.reliability import metrics
from tests.support import shared, shared_golden
from tests.support.scoring import soft_targets, vqa_accuracy


def test_normalisation_is_the_official_one():
    cases = shared_golden("answer_normalisation")["cases"]
    assert [[text, answers.normalise(text)] for text, _ in cases] == cases


def test_scores_are_the_official_ones():
    files = shared("golden/vqa_predictions.json"), shared("data/vqa-v2-sample/vqa_annotatons_valid.json")
    expected, found = (
        shared_golden("vqa_predictions_expected"),
        api.evaluate(predictions=files[0], annotations=files[1]),
    )
    for name in ("accuracy", "by_answer_type", "auc", "coverage"):
        assert found[name] == pytest.approx(expected[name], abs=1e-6)
    scores = metrics.Outcomes.of(*read_predictions(files[:1], files[1])[0][:3]).score
    assert scores.tolist() == pytest.approx(expected["per_question"], abs=1e-6)


@pytest.mark.parametrize(("matches", "accuracy"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (9, 1)])
def test_each_annotator_is_left_out_in_turn(matches, accuracy):
    references = ["Two"] * matches + ["cat"] * (10 - matches)
    assert vqa_accuracy("2", references, official=True) == (pytest.approx(accuracy), matches >= 5)


def test_unanimous_annotators_need_the_exact_string():
    assert vqa_accuracy("Blue.", ["blue"] * 10, official=True)[0] == 0
    assert vqa_accuracy("Blue.", ["blue"] * 9 + ["red"], official=True)[0] == 1
    assert vqa_accuracy(" BLUE ", ["blue"], official=False) == (1, True)


def test_spellings_of_one_answer_add_up():
    assert soft_targets(["two", "two", "2", "2", "cat"], True, False, ["cat", "2"]) == {"2": 1.0, "cat": 0.3}


def test_users_answers_stay_apart_and_keep_their_spelling():
    given = ["B+", "B-", "None", "0", "-5", "5"]
    questions = Questions.of([Question(i, "", "q", (answer,)) for i, answer in enumerate([*given, "B+", "b+"])])
    vocabulary = Vocabulary.build(questions, [], 1)
    assert sorted(vocabulary.answers) == sorted(given)
    target, score = vocabulary.targets(questions)
    assert target[[0, 6, 7], 0].tolist() == [0, 0, 0] and score.min() == 1
    assert vocabulary.counts(questions)[0, 0] == 3  # class 0 is counted like any other


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("What's the man’s T-shirt?", ["what", "'s", "the", "man", "'s", "t", "shirt"]),
        ("这是什么？", ["这", "是", "什", "么"]),
        ("यह क्या है?", ["यह", "क्या", "है"]),
        ("Какого ЦВЕТА?", ["какого", "цвета"]),
    ],
)
def test_words_in_any_script(text, words):
    assert words_of(text) == words


def test_ece_at_the_ends_and_in_half_precision():
    assert metrics.ece([0, 1], [0, 1]) == 0
    assert metrics.ece([0, 1], [1, 0]) == 1
    assert metrics.ece([0.9, 0.9, 0.3], [1, 0, 0]) == pytest.approx(2 / 3 * 0.4 + 0.1)
    assert metrics.ece(torch.full((100_000,), 0.75).half().numpy(), np.arange(100_000) % 2) == 0.25


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [2, 1, 0]])
def test_ties_are_answered_together(order):
    frontier = metrics.risk_frontier(np.array([0.9, 0.9, 0.5])[order], np.array([1, 0, 1])[order])
    assert metrics.at_risk(frontier, 0.1) == (np.inf, 0)
    assert metrics.at_risk(frontier, 0.4) == (0.5, 1)


def test_auc_of_one_confidence():
    assert metrics.auc([0.5] * 5, [1, 0, 0, 1, 1]) == pytest.approx(0.4 * (1 - 1 / 5))


@given(st.lists(st.tuples(st.sampled_from([0.1, 0.5, 0.8, 1.0]), st.sampled_from([0, 0.3, 1])), min_size=1))
def test_thresholds_against_trying_them_all(rows):
    confidence, score = np.array(rows, dtype=float).T
    kept = [confidence >= threshold for threshold in confidence]
    widest = max((k.mean() for k in kept if (1 - score[k]).mean() <= 0.2 + 1e-12), default=0)
    assert metrics.at_risk(metrics.risk_frontier(confidence, score), 0.2)[1] == pytest.approx(widest)
    best = max(0, *((np.where(score > 0, score, -10) * k).mean() for k in kept))
    threshold = metrics.best_threshold(confidence, score, 10)
    assert metrics.effective_reliability(confidence, score, 10, threshold) == pytest.approx(best)


def test_overconfidence_and_the_mixture():
    questions = Questions.of([Question(i, "", "q", ("a",)) for i in range(90)])
    right = metrics.Outcomes.of(questions, ["a"] * 90, [0.9] * 90)
    wrong = metrics.Outcomes.of(questions, ["b"] * 90, [0.6] * 90)
    mixed = metrics.summarise(metrics.mixture(right, wrong))
    assert (mixed["questions"], mixed["accuracy"], mixed["oc"]) == pytest.approx((100, 0.9, 0.6))


@given(st.text(st.characters(max_codepoint=127)) | st.text("as' $_1"))
def test_ascii_has_the_words_that_any_script_has(text):
    assert words_of(text) == words_of(f"{text} é")[:-1]
