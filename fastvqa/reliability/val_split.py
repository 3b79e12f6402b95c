"""Which of val's clusters may choose things, and which are kept to test the thresholds of risk."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.hashes import hash_fraction, hash_fractions
from fastvqa.data.question import Question
from fastvqa.reliability.leakage.grouping import Clusters

FITTING_SHARE = 0.25
_SALT = "fitting "


def fitting_rows(questions: Sequence[Question], share: float = FITTING_SHARE) -> NDArray[np.bool_]:
    """True for the questions of about `share` of the clusters, and of at least one.

    A cluster stays on its side whatever the seed, the order or the other clusters, and a larger share only adds to
    a smaller one. `kept_on_their_sides` keeps it there when its name changes.
    """
    fractions = hash_fractions(questions, _SALT)
    return fractions <= max(share, fractions.min())


def fitting_first(questions: Sequence[Question]) -> list[Question]:
    """In the order in which a growing share takes them."""
    return [questions[row] for row in np.argsort(hash_fractions(questions, _SALT), kind="stable")]


def kept_on_their_sides(questions: Sequence[Question], is_fitting: Mapping[str, bool]) -> list[Question]:
    """Rename the clusters in `is_fitting`, where need be, so that `fitting_rows` puts each on the side given there."""
    names = {}
    for cluster, wanted in is_fitting.items():
        name = cluster
        while (hash_fraction(name, _SALT) <= FITTING_SHARE) != wanted:
            name += "\0"  # which no file's name has
        if name != cluster:
            names[cluster] = name
    return Clusters(names).applied(questions)
