"""Finds the words, phrases or other parts of questions that several independent groups of questions use.

A group holds related questions, such as those about one patient. A model's files may list a part that several groups
use. A part that only one group uses, such as a name, could point to that patient.
"""

from collections.abc import Hashable
from typing import TypeVar

import numpy as np

from fastvqa.data.columns import Column, Integers, ListColumn
from fastvqa.data.groups import group_indices
from fastvqa.data.questions import Questions

Part = TypeVar("Part", bound=Hashable)


def common_parts(questions: Questions, texts: Column[str], parts: ListColumn[Part], min_groups: int) -> set[Part]:
    """Return the parts that occur in the questions of at least `min_groups` groups.

    Args:
        questions: The questions to search.
        texts: One of their columns, such as their text or their type.
        parts: The parts, such as the words, of each of `texts.distinct()`.
        min_groups: How many groups must use a part.
    """
    if min_groups <= 1:
        return set(parts.items.distinct())
    text_codes, groups = _distinct_pairs(texts.compact().codes, group_indices(questions))
    # No text needs more than `min_groups` of its groups, which keeps the rest small on large data.
    place_within_text = np.arange(len(text_codes)) - np.searchsorted(text_codes, text_codes)
    is_needed = place_within_text < min_groups
    used = parts.take(text_codes[is_needed])
    part_codes, _ = _distinct_pairs(used.items.codes, groups[is_needed].repeat(used.lengths))
    common_codes = np.flatnonzero(np.bincount(part_codes) >= min_groups)
    return {parts.items.values[code] for code in common_codes.tolist()}


def _distinct_pairs(first: Integers, second: Integers) -> tuple[Integers, Integers]:
    """Return the distinct pairs of two arrays of natural numbers, as two arrays, sorted by the first."""
    base = np.int64(second.max(initial=0)) + 1
    numbers = np.sort(first * base + second)
    is_new = np.diff(numbers, prepend=-1) != 0
    return np.divmod(numbers[is_new], base)
