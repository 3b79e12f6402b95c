"""The promise of --risk, against true risks that are known."""

import numpy as np
import pytest
import torch

from bench.risk import RISKS, WORLDS, World, draw_val, simulate
from fastvqa import InputError
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.reliability.correctness_model import CorrectnessModel, one_hot
from fastvqa.reliability.learn_then_test import bound_risk
from fastvqa.reliability.risk import NEVER
from fastvqa.reliability.val_split import SELECTION_FRACTION, selection_mask
from fastvqa.report.figures import guarantee_table


def bound(confidence, score, picture=None, **options):
    picture = np.arange(len(score)) if picture is None else picture
    return bound_risk(
        np.asarray(confidence, float), np.asarray(score, float), picture, picture % 4 == 0, 0.75, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS, ids=lambda world: world.label)
def test_the_promise_is_kept_and_is_not_timid(world):
    for size in (20, 200, 5000):
        broken, coverage = simulate(world, size, draws=80)
        assert broken.max() <= 0.1
    assert world.allowed_coverage(RISKS[2]) - coverage[2] < 0.1


@pytest.mark.parametrize(("size", "error"), [(20, 0.11), (1, 0.11)])
def test_a_risk_just_out_of_reach_is_seldom_promised(size, error):
    """Whole pictures are wrong at once, whatever the confidence, so that every promise of 0.1 is a broken one."""
    random, picture = np.random.default_rng(0), np.arange(400) // size
    draws = [(random.random(400), (random.random(400) > error)[picture]) for _ in range(100)]

    def share_promised(picture):
        return np.mean([bound(*draw, picture, risks=np.array([0.1])).guarantee(0.1).coverage > 0 for draw in draws])

    assert share_promised(picture) <= 0.1
    assert size == 1 or share_promised(np.arange(400)) > 0.15  # had the questions been taken for independent


def test_independent_questions_get_the_exact_binomial_bound():
    # 24 flawless questions are tested: 0.9^24 = 0.080 is within a tenth, and 0.91^24 = 0.104 is not.
    flawless = bound(np.ones(32), np.ones(32))
    assert flawless.lowest_risk == 0.092 and flawless.guarantee(0.1).coverage == 1
    assert flawless.guarantee(0.09).threshold is None and not flawless.guarantee(0.09).passes(np.ones(1)).any()


def test_repeating_a_picture_s_questions_adds_no_evidence():
    once, repeated = bound(np.ones(32), np.ones(32)), bound(np.ones(640), np.ones(640), np.arange(640) // 20)
    assert once.lowest_risk <= repeated.lowest_risk < 0.12


def test_a_partly_right_answer_is_partly_a_loss():
    assert 0.1 < bound(np.ones(4000), np.full(4000, 0.9)).lowest_risk < 0.115


def test_the_fitting_pictures_test_nothing():
    assert bound(np.ones(400), np.arange(400) % 4 == 0).lowest_risk == 1
    assert bound(np.ones(400), np.arange(400) % 4 > 0).lowest_risk == bound(np.ones(400), np.ones(400)).lowest_risk


def test_a_higher_risk_never_answers_less_and_unknown_questions_never_pass():
    confidence, *rest = draw_val(WORLDS[2], 1500, np.random.default_rng(0))
    confidence[:30] = NEVER
    result = bound_risk(confidence, *rest, 0.75)
    promises = [result.guarantee(risk) for risk in np.linspace(0, 1, 51)]
    coverages = [promise.passes(confidence).mean() for promise in promises]
    assert coverages == sorted(coverages) == [promise.coverage for promise in promises]
    assert (coverages[0], coverages[-1]) == (0, 0.98)
    for risk in (-0.1, 5, np.nan):
        with pytest.raises(InputError, match="a fraction from 0 to 1"):
            result.guarantee(risk)


@pytest.mark.parametrize("sizes", [(1,), (4,)])
def test_the_advised_size_of_val_is_about_what_it_takes(sizes):
    world, random = World("", sizes, 0.3), np.random.default_rng(0)

    def draw(size):
        return bound_risk(*draw_val(world, size, random), 0.75, risks=np.array([0.05]))

    needed = int(np.median([draw(120).questions_needed(0.05) or 10**6 for _ in range(9)]))
    enough, too_few = (
        np.mean([draw(size).guarantee(0.05).coverage > 0 for _ in range(20)]) for size in (needed, needed // 10)
    )
    assert enough >= 0.5 > too_few


def split_val(questions):
    rows = selection_mask(questions)
    return [questions[rows], questions[~rows]]


def test_a_picture_keeps_its_side_in_any_company():
    questions = Questions.of([Question(index, f"{index // 3}.jpg", "why") for index in range(3000)])
    fitting, testing = split_val(questions)
    assert len(fitting) / 3000 == pytest.approx(SELECTION_FRACTION, abs=0.04)
    assert not {q.image for q in fitting} & {q.image for q in testing}
    assert set(split_val(questions[:500][::-1])[0]) == set(fitting) & set(questions[:500])
    assert selection_mask(questions, 0.5)[selection_mask(questions)].all() and split_val(testing[:1]) == [
        testing[:1],
        [],
    ]


def test_the_testing_pictures_cannot_change_the_order_of_the_confidences():
    random = np.random.default_rng(0)
    log_odds, fitting = torch.tensor(random.normal(size=(400, 2)) * 3), np.arange(400) < 100
    first, second = ((log_odds[:, head] > 0).double().numpy() for head in (0, 1))
    models = [
        CorrectnessModel.fit(log_odds, np.where(fitting, first, rest), fitting) for rest in (first, second, 1 - first)
    ]
    assert len({tuple(model(log_odds).argsort().tolist()) for model in models}) == 1
    assert len({tuple(model.weights) for model in models}) == 3 and models[0].ranking[0] > 0.8


@pytest.mark.parametrize(
    ("pictures", "questions", "score", "is_shown"),
    [
        (100, 100, 0.7, False),
        (15, 60, 0.5, False),
        (15, 300, 0.6, False),
        (2000, 2000, 0.7, False),
        (400, 400, 0.5, True),
    ],
)
def test_a_better_model_is_asked_for_only_where_a_lower_bound_shows_it(pictures, questions, score, is_shown):
    found = bound(np.ones(questions), np.full(questions, score), np.arange(questions) % pictures)
    assert ("would take a better model" in found.guarantee(0.3).explanation) == is_shown
    assert ("errs too often" in str(guarantee_table(found.summary(0.3), {}))) == is_shown


def test_a_large_val_supports_a_risk_just_above_errors_that_no_confidence_foresees():
    random = np.random.default_rng(0)
    draws = [bound(random.random(8000), random.random(8000) > 0.085, risks=np.array([0.1])) for _ in range(10)]
    assert [draw.guarantee(0.1).coverage for draw in draws].count(1) >= 9


def test_a_confidence_is_turned_around_only_on_clear_evidence():
    random, fitting = np.random.default_rng(0), np.arange(200) < 50
    log_odds = torch.tensor(random.normal(size=(200, 1)) * 3)
    inverted = CorrectnessModel.fit(log_odds, 1.0 * (log_odds[:, 0] < -2).numpy(), fitting)
    assert inverted(torch.tensor([[-5.0]])) > 0.8 > 0.1 > inverted(torch.tensor([[5.0]]))
    noise = [CorrectnessModel.fit(log_odds, 1.0 * (random.random(200) < 0.5), fitting).ranking for _ in range(30)]
    assert noise.count([1]) >= 28 and CorrectnessModel.fit(log_odds, np.ones(200), fitting & False).ranking == [1]


def test_a_seldom_given_answer_gets_its_own_confidence():
    """One answer in twenty is right half the time, though its log-odds lie where the other's would mean a tenth."""
    random = np.random.default_rng(0)
    classes = torch.tensor(random.random(4000) < 0.05).long()
    log_odds = torch.tensor(random.normal(size=4000)) * (1 - 0.8 * classes) + 3 - 5 * classes
    correct = 1.0 * (random.random(4000) < torch.where(classes > 0, 0.5, log_odds.sigmoid()).numpy())
    answers, is_seldom = one_hot(classes.numpy(), 2), classes.numpy() > 0
    model = CorrectnessModel.fit(log_odds[:, None], correct, np.arange(4000) < 100, answers=answers)
    before = model(log_odds[:, None], classes)
    after = model.with_corrections(before, classes, model.fit_corrections(before, correct, answers))
    gaps = [abs((chance.numpy() - correct)[is_seldom].mean()) for chance in (before, after)]
    assert gaps[0] > 0.05 and gaps[1] < 0.02


def test_offsets_tell_answers_apart_that_the_log_odds_cannot():
    random = np.random.default_rng(0)
    log_odds, classes, fitting = (
        torch.tensor(random.normal(size=(400, 2)) * 3),
        random.integers(2, size=400),
        np.arange(400) < 50,
    )
    correct = 1.0 * (random.random(400) < np.array([0.95, 0.05])[classes])
    model = CorrectnessModel.fit(log_odds, correct, fitting, answers=one_hot(classes, 3))
    right, wrong, unseen = model(torch.zeros(3, 2), torch.arange(3))
    assert right > 0.85 > unseen > 0.15 > wrong and model.offsets[2] == 0
    relabelled = CorrectnessModel.fit(log_odds, np.where(fitting, correct, 1), fitting, answers=one_hot(classes, 3))
    assert (relabelled.ranking, relabelled.offsets) == (model.ranking, model.offsets)
