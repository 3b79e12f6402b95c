"""The interval of an accuracy, against SciPy and against known truths."""

import numpy as np
import pytest
from scipy import stats

from fastvqa.reliability.interval import accuracy_interval


def test_independent_questions_get_the_exact_binomial_interval():
    score = (np.arange(2000) < 300).astype(float)
    exact = stats.binomtest(300, 2000).proportion_ci(method="exact")
    assert accuracy_interval(score, np.arange(2000)) == pytest.approx(list(exact), abs=1e-4)


@pytest.mark.parametrize("right", [0, 6, 15])
def test_repeating_an_image_s_question_adds_no_evidence(right):
    score, groups = (np.arange(15) < right).astype(float), np.arange(15)
    low, high = accuracy_interval(score, groups)
    assert accuracy_interval(score.repeat(9), groups.repeat(9)) == pytest.approx([low, high])
    assert 0 <= low <= right / 15 <= high <= 1 and high - low > 0.2


def test_groups_that_score_alike_do_not_make_it_certain():
    low, high = accuracy_interval(np.tile([1.0, 0], 15), np.arange(15).repeat(2))
    assert high - low > 0.3
    assert accuracy_interval(np.array([1.0, 0]), np.zeros(2, int)) == [0, 1]


@pytest.mark.parametrize(("group_count", "accuracy"), [(15, 0.5), (15, 0.9), (150, 0.7)])
def test_it_holds_the_truth_where_an_interval_by_questions_does_not(group_count, accuracy):
    random, by_group, by_question = np.random.default_rng(0), [], []
    for _ in range(500):
        groups = np.arange(group_count).repeat(random.integers(1, 12, group_count))
        chances = random.beta(accuracy, 1 - accuracy, group_count)
        score = (random.random(len(groups)) < chances[groups]).astype(float)
        for held, units in ((by_group, groups), (by_question, np.arange(len(score)))):
            low, high = accuracy_interval(score, units)
            held.append(low <= accuracy <= high)
    assert np.mean(by_group) > 0.93 and np.mean(by_question) < 0.85
