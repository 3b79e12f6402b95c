"""Groups of related questions, and splitting data so that no group lies on both sides.

A group holds the questions that are not independent of each other: those about one image, about its copies and
near-copies, or about one subject (a patient, study or video). Every split that fastvqa makes, the risk guarantee and
the bootstrap treat a group as one unit. `fastvqa.reliability.leakage.grouping` searches for the related images; this
module only uses the result.
"""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.questions import Questions


def group_indices(questions: Questions) -> NDArray[np.int64]:
    """Return each question's group as a number, counting from 0 in order of first appearance."""
    return questions.group_names.compact().codes.astype(np.int64)


class Grouping(NamedTuple):
    """The result of a search for related images: which groups merge, and what was found."""

    joined: Mapping[str, str]  # from a group's name to that of the larger group that it becomes part of
    near: bool = False  # whether near-copies count as related
    copies: int = 0  # images that are exact copies of another
    near_copies: int = 0  # images that are near-copies of another
    groups: int = 0  # distinct subjects (values of `Question.group`)
    lookalikes: int = 0  # `near_copies` again, if they are so many that their sets might be classes; otherwise 0

    def apply(self, questions: Questions) -> Questions:
        """Return the questions, with each one of a merged group moved into the larger group."""
        if not self.joined:
            return questions
        larger_groups = questions.group_names.map(lambda name: self.joined.get(name, ""))
        return questions.replace(cluster=larger_groups.where(larger_groups.is_truthy(), questions.cluster))

    def notes(self) -> list[str]:
        """Return a warning for the user if the sets of similar images might be classes, and not subjects."""
        if not self.lookalikes:
            return []
        return [
            f"{self.lookalikes:,} images look much like others, and such sets were taken for subjects, as the frames "
            "of one clip are. Each stays on one side of a split, so the figures are for new subjects, and an answer "
            "that only val's sets have is never learnt. If the sets are the classes to be recognised, prepare again "
            "with --no-near-copies."
        ]


def hash_fraction(group: str, salt: str) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on a group's name and the `salt`."""
    digest = hashlib.sha256((salt + group).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def hash_fractions(questions: Questions, salt: str) -> NDArray[np.float64]:
    """Return the `hash_fraction` of each question's group."""
    return questions.group_names.array(lambda group: hash_fraction(group, salt), np.float64)


def split_by_group(questions: Questions, fraction: float, salt: str = "") -> tuple[Questions, Questions]:
    """Split the questions in two, keeping each group whole.

    The groups are chosen by a hash of their names, so neither a seed nor the order of the questions changes the split.

    Args:
        questions: The questions to split.
        fraction: The fraction of the groups that goes into the first part, which gets at least one.
        salt: Splits with different salts are independent of each other.

    Returns:
        The questions of the chosen groups, and the other questions.
    """
    draws = hash_fractions(questions, salt)
    sorted_draws = np.unique(draws)  # one for each group
    chosen_count = max(1, round(fraction * len(sorted_draws)))
    is_chosen = draws <= sorted_draws[chosen_count - 1]
    return questions[is_chosen], questions[~is_chosen]
