"""Finds the words, phrases or other parts of questions that several independent groups of questions use.

A group holds related questions, such as those about one patient. A model's files may list a part that several groups
use. A part that only one group uses, such as a name, could point to that patient.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from fastvqa.data.groups import group_of
from fastvqa.data.question import Question

Part = TypeVar("Part", bound=Hashable)


def common_parts(
    questions: Iterable[Question], parts_of: Callable[[str], Iterable[Part]], min_groups: int, field: str = "text"
) -> set[Part]:
    """Return the parts that occur in the questions of at least `min_groups` groups.

    Args:
        questions: The questions to search.
        parts_of: Returns the parts of a text, such as its words. It is called once for each distinct text.
        min_groups: How many groups must use a part.
        field: The field of `Question` that holds the text.
    """
    # Both tables stop collecting groups at `min_groups`, which keeps them small on large data.
    groups_by_text: dict[str, set[str]] = defaultdict(set)
    for question in questions:
        groups = groups_by_text[getattr(question, field)]
        if len(groups) < min_groups:
            groups.add(group_of(question))

    groups_by_part: dict[Part, set[str]] = defaultdict(set)
    for text, groups in groups_by_text.items():
        for part in parts_of(text):
            if len(groups_by_part[part]) < min_groups:
                groups_by_part[part] |= groups
    return {part for part, groups in groups_by_part.items() if len(groups) >= min_groups}
