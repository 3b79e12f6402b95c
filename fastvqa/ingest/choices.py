"""Multiple choice: a question's choices, and the one that an index, a letter or a text names."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from fastvqa.data.answers import fold
from fastvqa.data.question import MAX_ANSWERS
from fastvqa.ingest.cells import as_list, as_text, id_key
from fastvqa.ingest.reading import BadRowError, format_value
from fastvqa.utils.errors import InputError

NOTATIONS = ("text", "letter", "from-0", "from-1")
_LETTER = re.compile(r"\(?([A-Za-z])(?:[.:)]+\s*(.*))?", re.S)  # B, (B), b. or B: crow


def as_choices(cells: list[Any], separator: str | None) -> tuple[str, ...]:
    """From one cell with a list, or a cell for each. An empty one keeps its place, since letters count it."""
    items: list[Any] | None = cells
    if len(cells) == 1 and isinstance(cells[0], dict):
        is_lettered = "".join(sorted(map(str, cells[0]))).upper() == ascii_uppercase[: len(cells[0])]
        items = [cells[0][letter] for letter in sorted(cells[0])] if is_lettered else None
    elif len(cells) == 1 and (items := as_list(cells[0], in_text=True)) is None:
        text = as_text(cells[0], "the choices")
        items = text.split(separator) if separator else None if text else []
    if items is None or len(items) > MAX_ANSWERS:
        advice = "--answer-separator divides them, and --column choices= ignores them"
        raise BadRowError(f"choices must be a list of up to {MAX_ANSWERS}, got {format_value(cells[0])}; {advice}")
    choices = [as_text(item, "a choice (--column choices= ignores them)") for item in items]
    labels = [(letter, _LETTER.fullmatch(text)) for letter, text in zip(ascii_uppercase, choices, strict=False) if text]
    if len(labels) > 1 and all(match and match[1].upper() == letter and match[2] for letter, match in labels):
        choices = [match[2] if (match := _LETTER.fullmatch(text)) else text for text in choices]  # A: heron, B: crow
    return tuple(choices) if any(choices) else ()


def resolve_choice(answer: str, choices: Sequence[str], notation: str) -> str:
    """Empty if it names none."""
    if notation == "text":
        alike = (choice for choice in choices if id_key(fold(choice)) == id_key(fold(answer)))  # 5.0 is 5
        return answer if answer in choices else next(alike, "")
    if notation == "letter":
        match = _LETTER.fullmatch(answer)
        choice = "".join(choices[ascii_uppercase.index(match[1].upper()) :][:1]) if match else ""
        return choice if not (match and match[2]) or fold(match[2]).rstrip(".") == fold(choice).rstrip(".") else ""
    number = id_key(answer)
    at = number - (notation == "from-1") if isinstance(number, int) else -1
    return choices[at] if 0 <= at < len(choices) else ""


def detect_notation(answers: Sequence[tuple[str, Sequence[str]]], where: object, flag: str) -> str:
    """The one by which most of these answers name one of their choices, unless another has as good a claim."""
    readings = {notation: [resolve_choice(*pair, notation) for pair in answers] for notation in NOTATIONS}
    fits = {notation: sum(map(bool, named)) for notation, named in readings.items()}
    best = max(NOTATIONS, key=fits.__getitem__)

    def has_claim(notation: str) -> bool:
        """A failed call's 0 or 4, however often it comes, must not decide how all the other answers are read."""
        pairs = zip(answers, readings[best], readings[notation], strict=True)
        rivalled = [(answer, own, its) for (answer, _), own, its in pairs if own != its]
        overruled = [own for _, own, its in rivalled if its]
        is_close = {best, notation} == {"from-0", "from-1"} or 2 * sum(map(bool, overruled)) >= fits[best]
        leads_without_zeros = sum(bool(its) - bool(own) for answer, own, its in rivalled if id_key(answer) != 0) > 0
        return fits[notation] == fits[best] or ("" in overruled and is_close) or leads_without_zeros

    claims = list(filter(has_claim, NOTATIONS))
    if any(readings[notation] != readings[best] for notation in claims):
        named = f"could name its choice as {' or '.join(claims)}"
        raise InputError(f"{where}: an answer such as {format_value(answers[0][0])} {named}; say which with {flag}")
    return best
