"""Divides val into a selection split and a risk-calibration split.

The selection split makes every choice that changes an answer, or the order of the confidences: the epoch, the rank,
the temperatures and so on. The risk-calibration split makes none, and so can test the thresholds of the risk guarantee.

Questions about related images form a group, which is never divided. A hash of the group's name decides its split.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.groups import Grouping, hash_fraction, hash_fractions
from fastvqa.data.questions import Questions

SELECTION_FRACTION = 0.25  # of val's groups
_SALT = "fitting "  # another would move the groups of existing runs to other splits


def selection_mask(questions: Questions, fraction: float = SELECTION_FRACTION) -> NDArray[np.bool_]:
    """Return whether each question is in the selection split, which has about `fraction` of the groups, at least one.

    A group's split does not depend on the seed, the order or the other groups, and a larger `fraction` only adds
    groups. To keep a group in its split when its name changes, use `pin_to_splits`.
    """
    hashes = hash_fractions(questions, _SALT)  # in [0, 1)
    return hashes <= max(fraction, hashes.min())


def selection_first(questions: Questions) -> Questions:
    """Sort the questions so that the selection split of any fraction is a prefix of them."""
    order = np.argsort(hash_fractions(questions, _SALT), kind="stable")
    return questions[order]


def pin_to_splits(questions: Questions, is_selection: Mapping[str, bool]) -> Questions:
    """Return the questions, with groups renamed where needed so that `selection_mask` agrees with `is_selection`.

    `is_selection` is keyed by a group's name. Groups that it does not hold are left as they are.
    """
    new_names = {}
    for group, wanted in is_selection.items():
        name = group
        while (hash_fraction(name, _SALT) <= SELECTION_FRACTION) != wanted:
            name += "\0"  # no file name has this character, so the new name is no other group's
        if name != group:
            new_names[group] = name
    return Grouping(new_names).apply(questions)
