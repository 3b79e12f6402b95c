"""What several groups have in common. A model may keep that, and not what would point to one patient's questions."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from fastvqa.data.groups import group_of
from fastvqa.data.question import Question

Part = TypeVar("Part", bound=Hashable)


def common_parts(
    questions: Iterable[Question], parts_of: Callable[[str], Iterable[Part]], min_groups: int, field: str = "text"
) -> set[Part]:
    """Returns those parts of the questions' texts, or of another `field`, that at least `min_groups` groups used."""
    by_text: dict[str, set[str]] = defaultdict(set)
    for question in questions:
        groups = by_text[getattr(question, field)]
        if len(groups) < min_groups:
            groups.add(group_of(question))
    by_part: dict[Part, set[str]] = defaultdict(set)
    for text, groups in by_text.items():
        for part in parts_of(text):
            if len(by_part[part]) < min_groups:
                by_part[part] |= groups
    return {part for part, groups in by_part.items() if len(groups) >= min_groups}
