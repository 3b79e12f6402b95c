"""Converts one value of a user's record to text, an id, a number, a list or a question's reference answers.

A format is typed if it has numbers and lists of its own, as JSON and Parquet have. In CSV and Excel files every value
arrives as text. A value that cannot be converted raises `BadRowError`, to which the caller adds the file and the place.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from fastvqa.data.question import MAX_ANSWER_LENGTH, MAX_ANSWERS, has_half_character, normalise_text
from fastvqa.ingest.printed_lists import parse_printed_list
from fastvqa.ingest.reading import BadRowError, format_value

MAX_REPLY_LENGTH = 100_000  # a language model may go on and on, which makes its answer wrong but not a bad row

_WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})(\.0+)?")  # pandas writes 7 as 7.0 in a column that has a gap
_ZERO_FRACTION = re.compile(r"(-?\d+)\.0+")
_STARTS_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*['"{]""")
_IN_BRACKETS = re.compile(r"\s*\[.*\]\s*")
_FORMULA_GUARD = re.compile(r"^'(?=[-=+@＝＋－＠])")
_MAX_INTEGER_BITS = 1000  # Python refuses to print a very large integer
_MAX_WHOLE_NUMBER = 10**18 - 1  # the largest that `_WHOLE_NUMBER` matches
_MMF_MARKER = "<copy>"  # MMF adds this to the list of a question's answers, and it is not one
_ANNOTATOR_KEYS = {"answer", "answer_id", "answer_confidence", "raw_answer"}


class WrittenNumber(str):
    """A JSON number with a fraction, kept as it was written, so that an answer of 1.50 does not become 1.5."""


_JSON_DECODER = json.JSONDecoder(parse_float=WrittenNumber)


class AnnotatorAnswer(str):
    """The text of a VQA-style record such as {"answer": "red", "answer_id": 1}.

    A file that has such records is scored by the VQA challenge's rule.
    """

    __slots__ = ()


class _UnlistedAnswer(str):
    """An answer that is a whole cell, and so is not MMF's marker even if it reads like it."""


def is_annotator_record(record: dict[str, Any]) -> bool:
    """Return whether a JSON object is only an annotator's answer, so that an `AnnotatorAnswer` can stand for it."""
    return type(record.get("answer")) in (str, int, WrittenNumber) and record.keys() <= _ANNOTATOR_KEYS


def as_text(value: Any, name: str, limit: int = MAX_ANSWER_LENGTH) -> str:
    """Return a text or a number as stripped text in Unicode's NFC form. None and NaN give the empty text.

    Args:
        value: The value of one cell.
        name: What to call the value in an error message, such as "the question".
        limit: The most characters that the text may have.
    """
    if isinstance(value, str):
        text = value.strip()
    elif value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    elif isinstance(value, float) or (isinstance(value, int) and value.bit_length() < _MAX_INTEGER_BITS):
        text = str(value).lower().removesuffix(".0")
    else:
        raise BadRowError(f"{name} must be text or a number, got {format_value(value)}")
    if len(text) > limit:
        raise BadRowError(f"{name} has {len(text):,} characters, past the limit of {limit:,}")
    if has_half_character(text):
        raise BadRowError(f"{name} holds half of a character, and so is not valid Unicode")
    return normalise_text(text)


def as_id(value: Any, typed: bool = True) -> int | str:
    """Return a record's id, or the empty text if it has none.

    In a typed format, an id that was text stays text. In any other, an id that reads as a whole number becomes one.
    """
    if type(value) is int and 0 <= value <= _MAX_WHOLE_NUMBER:  # the usual case, kept quick
        return value
    if not typed and isinstance(value, str):
        match = _WHOLE_NUMBER.fullmatch(value.strip())
        if match:
            return int(match[1])
    text = as_text(value, "the id")
    if type(value) is str:  # and not a WrittenNumber
        return text
    return id_key(text)


def id_key(identifier: int | str) -> int | str:
    """Return the form in which ids are compared, so that a table's ids match those of a JSON file.

    7, "7" and "7.0" all give 7. "007" stays as it is.
    """
    if isinstance(identifier, str) and (match := _WHOLE_NUMBER.fullmatch(identifier)):
        return int(match[1])
    return identifier


def as_number(value: Any) -> float:
    """Return a probability or its logarithm as a float, or NaN if `value` is no number. "80%" and "0,8" give 0.8."""
    if type(value) in (float, WrittenNumber):  # the usual cases, kept quick
        return float(value)
    try:
        text = as_text(value, "a number").replace(",", ".")  # in these ranges, a comma can only be a decimal one
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return float(text)
    except ValueError:
        return math.nan


def without_zero_fraction(text: str) -> str:
    """Return "2" for "2.0" and "-02" for "-02.00". Any other text is unchanged."""
    match = _ZERO_FRACTION.fullmatch(text)
    return match[1] if match else text


def without_formula_guard(cell: str) -> str:
    """Remove the leading apostrophe that keeps a spreadsheet from taking a cell such as '=1 for a formula."""
    return _FORMULA_GUARD.sub("", cell)


def as_list(value: Any, parse_text: bool = False) -> list[Any] | None:
    """Return the items of a list, a tuple or an array, and None for any other value.

    With `parse_text`, a text counts as a list if JSON, Python or NumPy would have printed a list that way.
    """
    if isinstance(value, str):
        return _parse_list(value) if parse_text and "[" in value else None
    if isinstance(value, np.ndarray):
        return np.atleast_1d(value).tolist()
    if isinstance(value, list | tuple):
        return list(value)
    return None


def _parse_list(text: str) -> list[Any] | None:
    """Return the list that was printed as `text`, or None if it is other text."""
    text = text.strip()
    if not text.startswith(("[", "array([")):
        return None
    with suppress(ValueError, RecursionError):
        return list(_JSON_DECODER.decode(text))
    return as_list(parse_printed_list(text))


def answer_items(value: Any, separator: str | None, is_plural: bool, typed: bool) -> list[Any]:
    """Return an item for each reference answer in a cell. `answer_text` gives an item's text.

    Args:
        value: One answer, a list of answers or of annotators' records, or a dict from answer to score.
        separator: The text that divides several answers in one cell, from --answer-separator.
        is_plural: Whether the column's name implies a list, as `answers` does.
        typed: Whether the file's format has lists of its own.
    """
    if type(value) is str and not separator and "[" not in value:  # the usual case, kept quick
        return [_UnlistedAnswer(value) if _MMF_MARKER in value else value]
    if isinstance(value, dict):
        if not isinstance(value.get("answer"), list):
            return _answers_from_scores(value)
        # Hugging Face stores a list of records as a record of lists.
        value = [{"answer": answer} for answer in value["answer"]]

    items = _listed_items(value, is_plural, typed)
    if separator and len(items) == 1 and isinstance(items[0], str) and separator in items[0]:
        items = items[0].split(separator)
    if len(items) > MAX_ANSWERS:
        raise BadRowError(f"it has {len(items):,} answers, past the limit of {MAX_ANSWERS}")
    return items


def _listed_items(value: Any, is_plural: bool, typed: bool) -> list[Any]:
    """Return the items of a cell that lists answers, or else the cell as the one item."""
    starts_list_of_texts = isinstance(value, str) and bool(_STARTS_LIST_OF_TEXTS.match(value))
    # A format with lists of its own has no need to print one, so there "[1991, 1994]" is one answer.
    parse_text = not typed or (is_plural and starts_list_of_texts)
    items = as_list(value, parse_text)
    if items is not None:
        return items
    if parse_text:
        was_meant_as_list = starts_list_of_texts or (is_plural and _IN_BRACKETS.fullmatch(str(value)))
        if was_meant_as_list:
            raise BadRowError(f'answers must be a list such as ["red", "dark red"], got {format_value(value)}')
    return [value]


def answer_text(item: Any) -> str | None:
    """Return the text of one of the `answer_items`, or None if it is only a marker."""
    if isinstance(item, dict):
        item = item.get("answer", item)
    text = as_text(item, "an answer")
    if text == _MMF_MARKER and not isinstance(item, _UnlistedAnswer):
        return None
    return text


def is_from_annotator(item: Any) -> bool:
    """Return whether one of the `answer_items` is an annotator's record."""
    return isinstance(item, AnnotatorAnswer | dict)


def _answers_from_scores(scores: dict[Any, Any]) -> list[Any]:
    """Return the answers of a dict such as PathVQA's {"red": 1}, in which every score must be 1."""
    are_ones = all(isinstance(score, str | int | float) and str(score) in ("1", "1.0") for score in scores.values())
    if len(scores) > MAX_ANSWERS or not are_ones:
        raise BadRowError(
            f"answers with scores other than 1 cannot be read, got {format_value(scores)}; list each reference"
        )
    return list(scores)
