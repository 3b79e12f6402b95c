"""Which of val's clusters may choose things, and which are kept to test the thresholds of risk."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.identity import hash_fractions
from fastvqa.data.question import Question

FITTING_SHARE = 0.25


def fitting_rows(questions: Sequence[Question], share: float = FITTING_SHARE) -> NDArray[np.bool_]:
    """True for the questions of about `share` of the clusters, and of at least one.

    A cluster stays on its side whatever the seed, the order or the other clusters, and a larger share only adds to
    a smaller one. So a picture that once chose an epoch never tests a threshold in a later calibration.
    """
    fractions = hash_fractions(questions, "fitting ")
    return fractions <= max(share, fractions.min())


def fitting_first(questions: Sequence[Question]) -> list[Question]:
    """In the order in which a growing share takes them."""
    return [questions[row] for row in np.argsort(hash_fractions(questions, "fitting "), kind="stable")]
