"""Writes a set of answers as one text, so that under --references set it is scored as any other answer is."""

import re
from collections.abc import Callable, Iterable

from fastvqa.data.answers import fold, normalise, normalise_textvqa

EMPTY_SET = "(nothing)"
_COMMA = re.compile(r",(?!\d{3})")  # but not that of 1,000
_NORMALISATIONS: dict[str, Callable[[str], str]] = {"exact": fold, "vqa": normalise, "textvqa": normalise_textvqa}


def as_set_text(members: Iterable[str]) -> str:
    """Return the members with commas between them, or `EMPTY_SET`."""
    return ", ".join(filter(None, members)) or EMPTY_SET


def members_of(text: str) -> list[str]:
    """Return what stands between the commas of a text."""
    members = [member.strip() for member in _COMMA.split(text)]
    return [member for member in members if member and member != EMPTY_SET]


def canonical_set(answers: Iterable[str], matching: str) -> str:
    """Return the one text that some answers give in any order, with any repeats, and in any spelling of `matching`."""
    normalisation = _NORMALISATIONS[matching]
    members = {normalisation(member) or fold(member) for member in members_of(", ".join(answers))}
    return as_set_text(sorted(members))
