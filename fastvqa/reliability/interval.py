"""The confidence interval of an accuracy, where questions about related images are not independent.

It is Wilson's interval at an effective number of questions, after Korn and Graubard (1998): the number of independent
questions whose mean would vary as much as this one does when whole groups are drawn. Unlike a bootstrap, it does not
shrink to a point when a few groups all score alike.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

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
    accuracy = float(score.mean())
    quantile = float(stdtrit(len(sizes) - 1, (1 + INTERVAL_LEVEL) / 2))  # of Student's t
    pull = quantile**2 * inflation / _effective_questions(score, groups)
    centre = (accuracy + pull / 2) / (1 + pull)
    half_width = math.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4) / (1 + pull)
    # The clamps only undo rounding, at an accuracy of 0 or 1.
    return [max(0.0, min(accuracy, centre - half_width)), min(1.0, max(accuracy, centre + half_width))]


def _effective_questions(score: NDArray[np.float64], groups: NDArray[np.int64]) -> float:
    """Return how many independent questions are worth as much as these, and at most their own number."""
    sizes = np.bincount(groups)
    accuracy = score.mean()
    if accuracy in (0, 1):  # nothing shows how far a group's questions go together, so assume that they wholly do
        return float(len(score) ** 2 / (sizes @ sizes))
    residuals = np.bincount(groups, weights=score - accuracy)
    variance = len(sizes) / (len(sizes) - 1) * (residuals @ residuals) / len(score) ** 2
    if_independent = accuracy * (1 - accuracy) / len(score)
    return float(len(score) * if_independent / max(variance, if_independent))
