"""What one value of a record means as text, as an id and as a list."""

import ast
import json
import math
import re
import sys
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from fastvqa.data.question import MAX_ANSWER_LENGTH, MAX_ANSWERS
from fastvqa.ingest.reading import BadRowError, shown

_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE = re.compile(r"(0|[1-9][0-9]{0,17})(\.0+)?")  # pandas writes 7.0 once a column has had a gap
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATOM = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|None|null|nan|[Tt]rue|[Ff]alse"
# One item of a list as JSON, Python or NumPy writes it. NumPy puts no commas between items, and may wrap each.
_ITEM = re.compile(
    rf"""\s*(?:np\.\w+\()?(?:u?({_STRING})|(\{{(?:{_STRING}|[^{{}}'"])*+\}})|({_ATOM}))\)?(?:\s*,|\s+|$)""", re.S
)
_LIST = re.compile(r"(?:array\()?\[(.*)\](?:,\s*dtype=[^()]*)?\)?", re.S)


class WrittenNumber(str):
    """A number with a fraction, as it was written: an answer of 1.50 must not become 1.5."""


class Annotator(str):
    """One entry of a VQA-style list of answers, which is what marks the official scoring rule."""

    __slots__ = ()


def as_text(value: Any, name: str, limit: int = MAX_ANSWER_LENGTH) -> str:
    if isinstance(value, str):
        text = str(value).strip()
    elif value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    elif isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
        text = str(value).lower().removesuffix(".0")
    else:
        raise BadRowError(f"{name} must be text or a number, got {shown(value)}")
    if len(text) > limit:
        raise BadRowError(f"{name} has {len(text):,} characters, past the limit of {limit:,}")
    if not text.isascii():
        if _SURROGATE.search(text):
            raise BadRowError(f"{name} holds half of a character, and so is not valid Unicode")
        text = unicodedata.normalize("NFC", text)
    return sys.intern(text)


def as_id(value: Any) -> int | str:
    """In the type that it came in. Empty if there is none."""
    text = as_text(value, "the id")
    return text if type(value) is str else id_key(text)


def id_key(identifier: int | str) -> int | str:
    """What 7, "7" and "7.0", but not "007", have in common, so that a table's ids meet a JSON file's."""
    match = isinstance(identifier, str) and _WHOLE.fullmatch(identifier)
    return int(match[1]) if match else identifier


def as_list(value: Any) -> list[Any] | None:
    """The items of a list, or of a list written as text, and None for anything else. Nothing in it is run."""
    if isinstance(value, np.ndarray):
        return np.atleast_1d(value).tolist()
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str) or "[" not in value or not (match := _LIST.fullmatch(value.strip())):
        return None
    inside, items, at = match[1].strip(), [], 0
    while at < len(inside):
        if not (item := _ITEM.match(inside, at)):
            return None
        items.append(_item(*item.groups()))
        at = item.end()
    return items


def _item(string: str | None, record: str | None, atom: str | None) -> Any:
    if atom:
        return None if atom in ("None", "null", "nan") else atom.removesuffix(".")  # NumPy writes 2.0 as 2.
    if string and "\\" not in string:
        return string[1:-1]
    source = string or record or ""
    with suppress(ValueError, RecursionError):
        return json.loads(source, parse_float=WrittenNumber)
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes that Python does not know
            return ast.literal_eval(source)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise BadRowError(f"{shown(source)} is not an item of a list") from error


def as_answers(value: Any, separator: str | None, is_plural: bool) -> tuple[tuple[str, ...], str]:
    """The references, and their form: `annotators` as in VQA, `alternatives`, or `plain`."""
    if isinstance(value, dict):
        if not isinstance(value.get("answer"), list):
            return _answers_scored_one(value), "alternatives"
        value = [{"answer": answer} for answer in value["answer"]]  # Hugging Face turns records into columns
    items = as_list(value)
    if items is None:
        looks_like_a_list = r"""\s*\[(\s*['"{]|.*\]\s*$)""" if is_plural else r"""\s*\[['"{]"""
        if isinstance(value, str) and re.match(looks_like_a_list, value):
            raise BadRowError(f'answers must be a list such as ["red", "dark red"], got {shown(value)}')
        items = [value]
    form = "annotators" if items and all(isinstance(item, Annotator | dict) for item in items) else "plain"
    if separator and len(items) == 1 and isinstance(items[0], str) and separator in items[0]:
        items, form = items[0].split(separator), "alternatives"
    if len(items) > MAX_ANSWERS:
        raise BadRowError(f"{len(items):,} answers is past the limit of {MAX_ANSWERS}")
    texts = (as_text(item.get("answer", item) if isinstance(item, dict) else item, "an answer") for item in items)
    # <copy> is a marker of MMF's. An annotator's empty answer counts in VQA's accuracy.
    return tuple(text for text in texts if (text or form == "annotators") and text != "<copy>"), form


def _answers_scored_one(scores: dict[Any, Any]) -> tuple[str, ...]:
    """PathVQA gives {answer: 1}."""
    ones = (isinstance(score, str | int | float) and str(score) in ("1", "1.0") for score in scores.values())
    if len(scores) > MAX_ANSWERS or not all(ones):
        raise BadRowError(f"answers with scores other than 1 cannot be read, got {shown(scores)}; list each reference")
    return tuple(filter(None, (as_text(answer, "an answer") for answer in scores)))
