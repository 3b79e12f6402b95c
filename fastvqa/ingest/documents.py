"""JSON, JSON Lines, CSV and TSV files as users save them, read into plain records."""

import csv
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from fastvqa.utils.errors import InputError

MAX_BYTES = 2 << 30
_SEPARATORS = (",", ";", "\t", "|")
_TITLE_ROWS = 20
# Dropped while parsing, so that GQA's questions fit in memory.
_UNUSED = frozenset({"groups", "types", "semantic", "semanticStr", "entailed", "equivalent", "fullAnswer"})


class Number(str):
    """A JSON number with a fraction, as it was written: an answer of 1.50 must not become 1.5."""


class Annotator(str):
    """One entry of a VQA-style list of answers, which is what marks the official scoring rule."""

    __slots__ = ()


def open_binary(path: Path) -> IO[bytes]:
    """The file's bytes, unpacked if it is gzipped, whatever its name."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is expected")
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")  # type: ignore[return-value]


def read_text(path: Path) -> str:
    content = bytearray()
    try:
        with open_binary(path) as file:
            while path.stat().st_size <= MAX_BYTES >= len(content) and (piece := file.read(1 << 24)):
                content += piece
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from error
    if max(path.stat().st_size, len(content)) > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 30} GiB of text")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or a zip archive; save it as CSV UTF-8, or unpack it")
    encoding = json.detect_encoding(bytes(content[:4]))  # UTF-8, -16 or -32, with or without a byte-order mark
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not UTF-8, and its code page cannot be told. Save it as UTF-8"
        ) from error


@lru_cache(maxsize=1 << 12)
def column_name(name: str) -> str:
    """`Question ID`, `question-id` and `questionId` are all `question_id`."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=I[dD]$)", "_", name.strip())).lower()


@lru_cache(maxsize=1 << 18)
def _annotator(answer: str) -> Annotator:
    return Annotator(answer)


class Repeated(dict[str, Any]):
    """A JSON object in which `key` came twice."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> Any:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated, seen = Repeated(found), set()
        repeated.key = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        return repeated
    if "answer" in found and found.keys() <= {"answer", "answer_id", "answer_confidence", "raw_answer"}:
        answer = found["answer"]
        if isinstance(answer, str | int) and not isinstance(answer, bool):
            return _annotator(str(answer))
    return found if _UNUSED.isdisjoint(found) else {sys.intern(k): v for k, v in pairs if k not in _UNUSED}


_JSON = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number, parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")


def json_values(text: str, path: Path) -> Iterator[Any]:
    """The one value of a JSON file, or the many of JSON Lines."""
    at = 0
    try:
        while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = _JSON.raw_decode(text, at)
            yield value
    except json.JSONDecodeError as error:
        cut = not text.rstrip().endswith(("}", "]")) or error.pos >= len(text.rstrip()) or "Unterminated" in error.msg
        cause = "the file is cut off" if cut else f"this is not valid JSON ({error.msg})"
        raise InputError(f"{path}, line {error.lineno}, column {error.colno}: {cause}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply, or has a number that is too long") from error


def is_json(text: str) -> bool:
    return re.match(r'\s*(\{\s*["}]|\[\s*[]["{]|[{[]\s*$)', text) is not None


def table_rows(
    text: str, path: Path, is_header: Callable[[set[str]], bool], needs: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row by column name, with where it stands. The header decides the separator, and may follow a title."""
    lines = io.StringIO(text, newline="").readlines()
    filled = [number for number, line in enumerate(lines) if line.strip(' \t\r\n,;|"')][:_TITLE_ROWS]
    for start in filled:
        found = [(separator, _cells(lines[start], separator)) for separator in _SEPARATORS]
        found = [(separator, names) for separator, names in found if is_header(set(names))]
        if found:
            separator, names = max(found, key=lambda pair: len(pair[1]))
            return _rows(lines, start, separator, names, path)
    first = f"; its first row is {lines[filled[0]].strip()[:80]!r}" if filled else "; it is empty"
    raise InputError(f"{path} is neither JSON nor a table whose header has {needs}{first}")


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [column_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def _rows(
    lines: list[str], start: int, separator: str, names: list[str], path: Path
) -> Iterator[tuple[str, dict[str, Any]]]:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {start + 1}: the header has two columns named {twice[0]!r}")
    named = max(index for index, name in enumerate(names) if name) + 1
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[named:]):
                    raise InputError(
                        f"{path}, line {line}: {len(cells)} cells under {named} columns; "
                        f"put quotes around text that holds {separator!r}"
                    )
                if len(cells) < named and not lines[start + reader.line_num].endswith(("\n", "\r")):
                    raise InputError(f"{path}, line {line}: the file is cut off, after {len(cells)} of {named} cells")
                yield f"line {line}", dict(zip(names, cells, strict=False))
            line = start + reader.line_num + 2
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote is misplaced or never closed, or the file is cut off ({error})"
        ) from error
