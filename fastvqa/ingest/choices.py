"""Reads the choices of a multiple-choice question, and finds the choice that an answer names.

Choices are a list in one column, or columns of their own, such as `A`, `B`, ... or `option1`, `option2`, ... Labels
such as `A:` are dropped from them. Where a file lists only the wrong choices, as Visual7W does, give `--column
wrong_choices=NAME`. A question without choices is an open one.

A notation is the way in which a file's answers name their choices. With the choices heron and crow, the answer crow is
"crow" in the notation `text`, "B" in `letter`, "1" in `from-0` and "2" in `from-1`.

The notation is found from the answers that name a choice in any. If most are not numbers, it is `letter` or `text`,
whichever fits more. Otherwise it must fit them all, since a failed call to a model may have written a 0. Where that
leaves no notation, or two that name different choices, you are asked for `--choice-answers` or `--choice-predictions`.

Implementation:

To resolve an answer is to replace it by the text of the choice that it names.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations
from string import ascii_uppercase
from typing import Any

import numpy as np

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
# A letter at the start of an answer. It is in brackets, or is set off from what follows, as the "A" of "A crow" is not.
_LEADING_LETTER = re.compile(
    r"""(?i:(?:option|choice)\s|\$)?
        (?: [(\[] (?P<bracketed>[A-Za-z]) [)\]] [.:]?
          | (?P<bare>[A-Za-z]) (?: $ | \.(?![a-z]\b) | [:)。\n] | \s[-–—]\s | (?=\s\()
                                 | ,?\s(?=because|since|which|is\s(?:the\s)?correct) ) )
        \s* (?P<rest>.*)""",
    re.S | re.X,
)
# After a letter, these show that the answer names several choices, or only lists them.
_SECOND_LETTER = re.compile(r"\A(?:[,/&]|and|or|\s)+\(?[A-Z]\b(?!\s[a-z])|^\(?[A-Z][.)]\s", re.M)

AnswersWithChoices = Column[tuple[str, tuple[str, ...]]]  # each answer, with the choices of its question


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
        is_wrapped = len(items) == 1 and isinstance(items[0], list)  # as in a record of MMMU-Pro
        return items[0] if is_wrapped else items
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


def alike_choices(choices: Sequence[str], canonical: Callable[[str], str]) -> tuple[str, ...]:
    """Return the first two different choices that have the same `canonical` form, such as "Aa" and "aa", or ()."""
    first_spelling: dict[str, str] = {}
    for choice in choices:
        first = first_spelling.setdefault(canonical(choice), choice)
        if first != choice:
            return first, choice
    return ()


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


def resolve_choices(answers: AnswersWithChoices, notation: str) -> Column[str]:
    """Apply `resolve_choice` to a column of answers."""
    return answers.map(lambda pair: resolve_choice(*pair, notation))


def _resolve_text(answer: str, choices: Sequence[str]) -> str:
    """Return the one choice that equals `answer`, if need be but for case, spacing, a full stop, or the .0 of 2.0."""
    if answer in choices:
        return answer
    wanted = _comparable(answer)
    alike = {choice for choice in choices if _comparable(choice) == wanted}
    if len(alike) > 1:  # such as "Aa" and "aa", so that only a full stop may differ
        alike = {choice for choice in alike if choice.rstrip(".。") == answer.rstrip(".。")}
    return alike.pop() if len(alike) == 1 else ""


@lru_cache(maxsize=1 << 16)
def _comparable(text: str) -> int | str:
    folded = fold(text)
    return id_key(folded.rstrip(".。") or folded)


def _resolve_letter(answer: str, choices: Sequence[str]) -> str:
    """Return the choice at the letter with which the answer starts, unless what follows names another."""
    match = _LEADING_LETTER.fullmatch(answer)
    if not match:
        return ""
    letter = match["bracketed"] or match["bare"]
    choice = _choice_at(ascii_uppercase.index(letter.upper()), choices)
    rest = match["rest"]
    if not rest:
        return choice
    named_by_rest = _resolve_text(rest, choices)
    if named_by_rest == choice:
        return choice
    is_a_choice_itself = _resolve_text(answer, choices)  # such as "E. coli"
    names_another = named_by_rest or _SECOND_LETTER.search(rest.removeprefix(choice))
    if is_a_choice_itself or names_another:
        return ""
    return choice


def _choice_at(index: int, choices: Sequence[str]) -> str:
    return choices[index] if 0 <= index < len(choices) else ""


def detect_notation(answers: AnswersWithChoices, where: object, flag: str) -> str:
    """Return the notation of a file's answers, by the rule at the top of this module.

    Numbers must all fit, because a script often writes a fixed one, such as 0, whenever a call to a model fails. With
    three choices, the answers 0, 0, 0, 1, 2, 3 fit `from-0` best, and yet may be `from-1` with three failures.

    Args:
        answers: The answers of a file.
        where: The file, for the error message.
        flag: The flag with which the user can state the notation, for the error message.

    Raises:
        InputError: If the rule does not decide.
    """
    resolved = {notation: resolve_choices(answers, notation) for notation in NOTATIONS}
    fits = {notation: choices.is_truthy() for notation, choices in resolved.items()}
    fits_any = np.any(list(fits.values()), axis=0)
    is_number = answers.array(lambda pair: isinstance(id_key(pair[0]), int), bool)

    most = max(fits["text"].sum(), fits["letter"].sum())
    candidates = [notation for notation in ("text", "letter") if fits[notation].sum() == most]
    if 2 * (is_number & fits_any).sum() >= fits_any.sum():
        if not np.array_equal(fits["text"] | fits["letter"], fits_any):
            candidates = []
        candidates += [notation for notation in _FIRST_NUMBER if np.array_equal(fits[notation], fits_any)]

    if candidates and not any(_conflict(resolved[one], resolved[other]) for one, other in combinations(candidates, 2)):
        return candidates[0]
    fitting = candidates or [notation for notation in NOTATIONS if fits[notation].any()]
    example = format_value(answers[int(fits_any.argmax())][0])
    raise InputError(
        f"{where}: it is unclear how answers such as {example} name their choices (by text, by letter, or by a number "
        f"counted from 0 or from 1). They fit {' or '.join(fitting)}; say which with {flag}"
    )


def _conflict(first: Column[str], second: Column[str]) -> bool:
    """Return whether some answer names one choice in one notation, and another choice in the other."""
    return bool((first.is_truthy() & second.is_truthy() & (first.codes_of(second) != first.codes)).any())
