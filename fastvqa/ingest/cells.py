"""What one value of a record means as text, as an id and as a list."""

import ast
import io
import json
import math
import re
import sys
import tokenize
import unicodedata
import warnings
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from fastvqa.data.question import MAX_ANSWER_LENGTH, MAX_ANSWERS
from fastvqa.ingest.reading import BadRowError, format_value

_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE = re.compile(r"(0|[1-9][0-9]{0,17})(\.0+)?")  # pandas writes 7.0 once a column has had a gap


class WrittenNumber(str):
    """A number with a fraction, as it was written: an answer of 1.50 must not become 1.5."""


class AnnotatorAnswer(str):
    """One entry of a VQA-style list of answers, which is what marks the official scoring rule."""

    __slots__ = ()


def as_text(value: Any, name: str, limit: int = MAX_ANSWER_LENGTH) -> str:
    if isinstance(value, str):
        text = value.strip()  # which is a plain str, whatever the subclass
    elif value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    elif isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
        text = str(value).lower().removesuffix(".0")
    else:
        raise BadRowError(f"{name} must be text or a number, got {format_value(value)}")
    if len(text) > limit:
        raise BadRowError(f"{name} has {len(text):,} characters, past the limit of {limit:,}")
    if not text.isascii():
        if _SURROGATE.search(text):
            raise BadRowError(f"{name} holds half of a character, and so is not valid Unicode")
        text = unicodedata.normalize("NFC", text)
    return sys.intern(text)


def as_id(value: Any, typed: bool = True) -> int | str:
    """In the type that it came in, or as a number if the format has no types. Empty if there is none."""
    if not typed and isinstance(value, str) and (match := _WHOLE.fullmatch(value.strip())):
        return int(match[1])
    text = as_text(value, "the id")
    return text if type(value) is str else id_key(text)


def id_key(identifier: int | str) -> int | str:
    """What 7, "7" and "7.0", but not "007", have in common, so that a table's ids meet a JSON file's."""
    match = isinstance(identifier, str) and _WHOLE.fullmatch(identifier)
    return int(match[1]) if match else identifier


def as_list(value: Any, in_text: bool = False) -> list[Any] | None:
    """The items of a list, and None for anything else. With `in_text`, JSON, Python or NumPy may have printed it."""
    if not isinstance(value, str):
        if isinstance(value, np.ndarray):
            return np.atleast_1d(value).tolist()
        return list(value) if isinstance(value, list | tuple) else None
    if not in_text or "[" not in value or not (text := value.strip()).startswith(("[", "array([")):
        return None
    with suppress(ValueError, RecursionError):
        return list(json.loads(text, parse_float=WrittenNumber))
    unreadable = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, tokenize.TokenError)
    with suppress(*unreadable), warnings.catch_warnings(action="ignore"):  # about escapes that Python does not know
        source = _with_commas(text)
        return as_list(_literal(ast.parse(source, mode="eval").body, source))
    return None


def _with_commas(text: str) -> str:
    """NumPy prints none between items, and Python would read 'a' 'b' as 'ab'."""
    if not re.search(r"""['"\d.})en]\s+['"\d{nNTF-]""", text):
        return text
    tokens = [token.string for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.string.strip()]
    pairs = pairwise(["[", *tokens])
    return "".join(token if last in "[({,:=.-" or token in "])},:=.(" else f",{token}" for last, token in pairs)


def _literal(node: ast.expr, source: str) -> Any:
    """Nothing is run: array(...) and np.str_(...) stand for what they wrap."""
    match node:
        case ast.List(items):
            return [_literal(item, source) for item in items]
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [wrapped]):
            return _literal(wrapped, source)
        case ast.Name("nan"):
            return None
        case ast.Constant(float()):
            return str(ast.get_source_segment(source, node)).removesuffix(".")  # NumPy prints 2.0 as 2.
    return ast.literal_eval(node)


def as_answers(value: Any, separator: str | None, is_plural: bool, typed: bool) -> tuple[tuple[str, ...], bool]:
    """The references, and whether they are annotators' records, as in VQA."""
    if type(value) is str and not separator and "[" not in value:
        return (text,) if (text := as_text(value, "an answer")) else (), False
    if isinstance(value, dict):
        if not isinstance(value.get("answer"), list):
            return _answers_scored_one(value), False
        value = [{"answer": answer} for answer in value["answer"]]  # Hugging Face turns records into columns
    has_quoted_items = isinstance(value, str) and bool(re.match(r"""\s*\[\s*['"{]""", value))
    in_text = not typed or (is_plural and has_quoted_items)  # else text is text, since the format has lists
    if (items := as_list(value, in_text)) is None:
        if in_text and (has_quoted_items or (is_plural and re.fullmatch(r"\s*\[.*\]\s*", str(value)))):
            raise BadRowError(f'answers must be a list such as ["red", "dark red"], got {format_value(value)}')
        items = [value]
    annotators = bool(items) and all(isinstance(item, AnnotatorAnswer | dict) for item in items)
    if separator and len(items) == 1 and isinstance(items[0], str) and separator in items[0]:
        items, annotators = items[0].split(separator), False
    if len(items) > MAX_ANSWERS:
        raise BadRowError(f"{len(items):,} answers is past the limit of {MAX_ANSWERS}")
    texts = (as_text(item.get("answer", item) if isinstance(item, dict) else item, "an answer") for item in items)
    # <copy> is a marker of MMF's. An annotator's empty answer counts in VQA's accuracy.
    return tuple(text for text in texts if (text or annotators) and text != "<copy>"), annotators


def _answers_scored_one(scores: dict[Any, Any]) -> tuple[str, ...]:
    """PathVQA gives {answer: 1}."""
    ones = (isinstance(score, str | int | float) and str(score) in ("1", "1.0") for score in scores.values())
    if len(scores) > MAX_ANSWERS or not all(ones):
        raise BadRowError(
            f"answers with scores other than 1 cannot be read, got {format_value(scores)}; list each reference"
        )
    return tuple(filter(None, (as_text(answer, "an answer") for answer in scores)))
