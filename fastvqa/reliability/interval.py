"""The confidence interval of an accuracy, where questions about related images are not independent.

It is Korn and Graubard's (1998): the exact binomial interval, for the number of independent questions whose mean would
vary as much as this one does when whole groups are drawn. Unlike a bootstrap, it does not shrink to a point when
a few groups all score alike.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

INTERVAL_LEVEL = 0.95


def accuracy_interval(score: NDArray[np.float64], groups: NDArray[np.int64], inflation: float = 1) -> list[float]:
    """Return the two ends of the interval at `INTERVAL_LEVEL` for the mean score on new groups.

    Args:
        score: [N], from 0 to 1.
        groups: [N], each question's group, numbered from 0 without gaps.
        inflation: Multiplies the variance, to allow for noise that the groups do not show.
    """
    sizes = np.bincount(groups)
    if len(sizes) < 2:
        return [0.0, 1.0]
    tail = (1 - INTERVAL_LEVEL) / 2
    few_groups = (stdtrit(len(sizes) - 1, tail) / ndtri(tail)) ** 2  # above 1, since they show the variance roughly
    count = _effective_questions(score, groups) / (few_groups * inflation)
    right = count * score.mean()
    wrong = count - right
    low = betaincinv(right, wrong + 1, tail) if right > 0 else 0
    high = betaincinv(right + 1, wrong, 1 - tail) if wrong > 0 else 1
    return [float(low), float(high)]


def _effective_questions(score: NDArray[np.float64], groups: NDArray[np.int64]) -> float:
    """Return how many independent questions are worth as much as these, and at most their own number."""
    sizes = np.bincount(groups)
    accuracy = score.mean()
    # A design effect is the variance of the mean, over that for independent questions.
    worst_effect = sizes @ sizes / len(score)  # if a group's questions are all right or all wrong together
    if accuracy in (0, 1):
        return float(len(score) / worst_effect)
    residuals = np.bincount(groups, weights=score - accuracy)
    observed_effect = residuals @ residuals / (len(score) * accuracy * (1 - accuracy))
    # A few groups may happen to include none that fails as a whole, so one group's worth of the worst case is added.
    effect = observed_effect + worst_effect / len(sizes)
    return float(len(score) / np.clip(effect, 1, worst_effect))
