"""Reads the choices of a multiple-choice question, and finds the choice that an answer names.

A notation is the way in which a file's answers name their choices. With the choices heron and crow, the answer crow is
"crow" in the notation `text`, "B" in `letter`, "1" in `from-0` and "2" in `from-1`. To resolve an answer is to
replace it by the text of the choice that it names.
"""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from fastvqa.data.answers import fold
from fastvqa.data.columns import Column
from fastvqa.data.question import MAX_ANSWERS
from fastvqa.ingest.cells import as_list, as_text, id_key
from fastvqa.ingest.reading import BadRowError, format_value
from fastvqa.utils.errors import InputError

NOTATION_MEANINGS = {  # for messages
    "text": "by its text",
    "letter": "by its letter",
    "from-0": "by its number, counted from 0",
    "from-1": "by its number, counted from 1",
}
NOTATIONS = tuple(NOTATION_MEANINGS)
_FIRST_NUMBER = {"from-0": 0, "from-1": 1}
_LETTERED = re.compile(r"\(?(?P<letter>[A-Za-z])(?:[.:)]+\s*(?P<text>.*))?", re.S)  # "B", "(B)", "b." or "B: crow"


def as_choices(cells: list[Any], separator: str | None) -> tuple[str, ...]:
    """Return a question's choices, from one cell that lists them or from one cell for each.

    An empty choice keeps its place, since an answer that is a letter or a number counts it.
    """
    items = _items_in_one_cell(cells[0], separator) if len(cells) == 1 else cells
    if items is None or len(items) > MAX_ANSWERS:
        raise BadRowError(
            f"choices must be a list of up to {MAX_ANSWERS}, got {format_value(cells[0])}; "
            "--answer-separator divides them, and --column choices= ignores them"
        )
    choices = [as_text(item, "a choice (--column choices= ignores them)") for item in items]
    if not any(choices):
        return ()
    if _are_lettered(choices):
        return tuple(map(_without_letter, choices))
    return tuple(choices)


def _items_in_one_cell(cell: Any, separator: str | None) -> list[Any] | None:
    """Return the choices in a list, in a dict by letter, or in text with separators. Return None for anything else."""
    if isinstance(cell, dict):
        letters = "".join(sorted(map(str, cell))).upper()
        if letters != ascii_uppercase[: len(cell)]:
            return None
        return [cell[letter] for letter in sorted(cell)]
    items = as_list(cell, parse_text=True)
    if items is not None:
        return items
    text = as_text(cell, "the choices")
    if separator:
        return text.split(separator)
    return None if text else []


def _are_lettered(choices: Sequence[str]) -> bool:
    """Return whether there are several choices, and each begins with its own letter, as in "A: heron", "B: crow"."""
    lettered = 0
    for letter, choice in zip(ascii_uppercase, choices, strict=False):
        if not choice:
            continue
        match = _LETTERED.fullmatch(choice)
        if not (match and match["letter"].upper() == letter and match["text"]):
            return False
        lettered += 1
    return lettered > 1


def _without_letter(choice: str) -> str:
    """Return "crow" for "B: crow"."""
    match = _LETTERED.fullmatch(choice)
    if match and match["text"]:
        return match["text"]
    return choice


def resolve_choice(answer: str, choices: Sequence[str], notation: str) -> str:
    """Return the choice that `answer` names in `notation`, or the empty text if it names none."""
    if notation == "text":
        return _resolve_text(answer, choices)
    if notation == "letter":
        return _resolve_letter(answer, choices)
    number = id_key(answer)
    if not isinstance(number, int):
        return ""
    return _choice_at(number - _FIRST_NUMBER[notation], choices)


def resolve_choices(answers: Column[tuple[str, tuple[str, ...]]], notation: str) -> Column[str]:
    """Apply `resolve_choice` to a column of answers, each with the choices of its question."""
    return answers.map(lambda pair: resolve_choice(*pair, notation))


def _resolve_text(answer: str, choices: Sequence[str]) -> str:
    """Return the choice that equals `answer`, if need be but for case, spacing, or the ".0" of a whole number."""
    if answer in choices:
        return answer
    wanted = id_key(fold(answer))
    return next((choice for choice in choices if id_key(fold(choice)) == wanted), "")


def _resolve_letter(answer: str, choices: Sequence[str]) -> str:
    """Return the choice at the answer's letter. Any text after the letter must be that choice's."""
    match = _LETTERED.fullmatch(answer)
    if not match:
        return ""
    choice = _choice_at(ascii_uppercase.index(match["letter"].upper()), choices)
    if match["text"] and fold(match["text"]).rstrip(".") != fold(choice).rstrip("."):
        return ""
    return choice


def _choice_at(index: int, choices: Sequence[str]) -> str:
    return choices[index] if 0 <= index < len(choices) else ""


def detect_notation(answers: Sequence[tuple[str, tuple[str, ...]]], where: object, flag: str) -> str:
    """Return the notation that resolves the most answers.

    Args:
        answers: Each answer of a file, with the choices of its question.
        where: The file, for the error message.
        flag: The flag with which the user can state the notation, for the error message.

    Raises:
        InputError: If another notation is plausible too, and would resolve some answer differently.
    """
    pairs = Column.of(answers)
    resolved = {}
    for notation in NOTATIONS:
        resolved[notation] = list(resolve_choices(pairs, notation))
    best = max(NOTATIONS, key=lambda notation: _count_resolved(resolved[notation]))
    texts = [answer for answer, _ in answers]
    plausible = [notation for notation in NOTATIONS if _is_plausible(notation, best, resolved, texts)]
    if any(resolved[notation] != resolved[best] for notation in plausible):
        raise InputError(
            f"{where}: it is unclear how answers such as {format_value(texts[0])} name their choices (by text, by "
            f"letter, or by a number counted from 0 or from 1). They fit {' or '.join(plausible)}; "
            f"say which with {flag}"
        )
    return best


def _count_resolved(resolved: Sequence[str]) -> int:
    return len(resolved) - resolved.count("")


def _is_plausible(rival: str, best: str, resolved: dict[str, list[str]], answers: Sequence[str]) -> bool:
    """Return whether the file might be in the notation `rival`, although `best` resolves at least as many answers.

    Counting is not enough. A script that queries a model often writes a fixed number, such as 0 or 4, whenever a call
    fails. Many such placeholders can put the wrong notation in the lead, and all real answers would then be misread.
    With three choices, the answers 0, 0, 0, 1, 2, 3 fit `from-0` best, and yet the 3 suggests `from-1` with failures.

    Args:
        rival: The notation in question.
        best: The notation that resolves the most answers.
        resolved: For each notation, the choice that each answer names, or the empty text.
        answers: The answers as they were written.
    """
    best_count = _count_resolved(resolved[best])
    if _count_resolved(resolved[rival]) == best_count:
        return True

    only_rival_resolves = []  # the answers that name a choice in `rival`, and none in `best`
    only_best_resolves = []
    conflicts = 0  # the number of answers that name one choice in `rival`, and another in `best`
    for answer, best_choice, rival_choice in zip(answers, resolved[best], resolved[rival], strict=True):
        if best_choice == rival_choice:
            continue
        if not best_choice:
            only_rival_resolves.append(answer)
        elif not rival_choice:
            only_best_resolves.append(answer)
        else:
            conflicts += 1

    # Where two notations compete for the same answers, one answer that only the rival explains is cause for doubt.
    both_are_numbers = {best, rival} == _FIRST_NUMBER.keys()
    compete = both_are_numbers or 2 * conflicts >= best_count
    if compete and only_rival_resolves:
        return True
    # Otherwise the count is taken again without the zeros, since 0 is the usual placeholder, to see if `rival` leads.
    return _count_nonzero(only_rival_resolves) > _count_nonzero(only_best_resolves)


def _count_nonzero(answers: Sequence[str]) -> int:
    return sum(id_key(answer) != 0 for answer in answers)
