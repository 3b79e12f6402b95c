"""Which of val's clusters may choose things, and which are kept to test the thresholds of risk."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.groups import Grouping, hash_fraction, hash_fractions
from fastvqa.data.question import Question

SELECTION_FRACTION = 0.25
_SALT = "fitting "


def selection_mask(questions: Sequence[Question], share: float = SELECTION_FRACTION) -> NDArray[np.bool_]:
    """True for the questions of about `share` of the clusters, and of at least one.

    A cluster stays on its side whatever the seed, the order or the other clusters, and a larger share only adds to
    a smaller one. `pin_to_splits` keeps it there when its name changes.
    """
    fractions = hash_fractions(questions, _SALT)
    return fractions <= max(share, fractions.min())


def selection_first(questions: Sequence[Question]) -> list[Question]:
    """In the order in which a growing share takes them."""
    return [questions[row] for row in np.argsort(hash_fractions(questions, _SALT), kind="stable")]


def pin_to_splits(questions: Sequence[Question], is_fitting: Mapping[str, bool]) -> list[Question]:
    """Rename the clusters in `is_fitting`, where need be, so that `selection_mask` puts each on the side given there."""
    names = {}
    for cluster, wanted in is_fitting.items():
        name = cluster
        while (hash_fraction(name, _SALT) <= SELECTION_FRACTION) != wanted:
            name += "\0"  # which no file's name has
        if name != cluster:
            names[cluster] = name
    return Grouping(names).apply(questions)
