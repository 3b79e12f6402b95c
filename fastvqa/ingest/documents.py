"""Any file as flat records. Its kind is known by its content."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from fastvqa.ingest import columnar, spreadsheets, workbooks
from fastvqa.ingest.cells import AnnotatorAnswer, WrittenNumber
from fastvqa.ingest.layouts import ObjectWithRepeatedKey, RecordFlattener
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import Document, NoQuestionsError, check_size, format_value
from fastvqa.ingest.roles import Roles
from fastvqa.utils.errors import InputError, as_input_error
from fastvqa.utils.pickles import load_plain

GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
# Dropped while parsing, so that GQA's and CLEVR's questions fit in memory.
_BULKY = ("groups", "types", "semantic", "semanticStr", "entailed", "equivalent", "fullAnswer", "program")
_ANNOTATOR_KEYS = {"answer", "answer_id", "answer_confidence", "raw_answer"}
_SPACE = re.compile(r"\s*")
_annotator = lru_cache(maxsize=1 << 18)(AnnotatorAnswer)  # one object for each answer, to save memory


def open_binary(path: Path) -> IO[bytes]:
    """The file's bytes, unpacked if it is gzipped, whatever its name."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is expected")
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")  # type: ignore[return-value]


def read_bytes(path: Path) -> bytes:
    content = io.BytesIO()
    check_size(path, path.stat().st_size)
    with as_input_error(path, *GZIP_ERRORS), open_binary(path) as file:
        while piece := file.read(1 << 24):
            content.write(piece)
            check_size(path, content.tell())
    return content.getvalue()


def open_document(path: Path, options: ReadOptions, roles: Roles) -> Document:
    with as_input_error(path, *GZIP_ERRORS), open_binary(path) as file:
        start = file.read(8)
    if start.startswith(columnar.SIGNATURES):
        return columnar.open_columnar(path, start, roles)
    content = read_bytes(path)
    if start.startswith(b"PK\x03\x04"):
        return workbooks.open_workbook(content, path, roles, options)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old .xls workbook, or has a password; save it as .xlsx or as CSV")
    if re.match(rb"\x93NUMPY|\x80[\x02-\x05]", start):
        try:
            return RecordFlattener(path, roles).document([load_plain(content, str(path))])
        except InputError as error:
            raise NoQuestionsError(str(error), is_table=True) from error
    text = decode(content, path, options.encoding)
    del content
    if re.match(r"\s*```", text):
        raise InputError(f"{path} begins with Markdown's code fence; delete the lines that hold ```")
    if path.suffix.lower() not in (".json", ".jsonl") and not re.match(r'\s*(\{\s*["}]|\[\s*[]["{]|[{[]\s*$)', text):
        return spreadsheets.open_text(text, path, roles, options)
    dropped = frozenset(key for key in _BULKY if not roles.columns([key]))
    return RecordFlattener(path, roles).document(list(json_values(text, path, dropped)))


def decode(content: bytes, path: Path, encoding: str | None = None) -> str:
    """A byte-order mark overrules `encoding`."""
    unicode = json.detect_encoding(content[:4])
    encoding = encoding if encoding and unicode == "utf-8" else unicode
    is_code_page = not codecs.lookup(encoding).name.startswith("utf")
    if is_code_page and not content.isascii() and content.decode(errors="ignore").encode() == content:
        remedy = "save all the files as UTF-8, and leave that flag out"
        raise InputError(f"{path} is UTF-8, which --encoding {encoding} would garble; {remedy}")
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not {encoding.upper()}. Save it as UTF-8, or name its code page with "
            "--encoding: cp1252 is Excel's in western Europe and the Americas"
        ) from error


def json_values(text: str, path: Path, dropped: frozenset[str] = frozenset()) -> Iterator[Any]:
    """The one value of a JSON file, or the many of JSON Lines."""

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | AnnotatorAnswer:
        record = dict(pairs)
        if len(record) < len(pairs):
            return ObjectWithRepeatedKey(pairs)
        if type(record.get("answer")) in (str, int, WrittenNumber) and record.keys() <= _ANNOTATOR_KEYS:
            return _annotator(str(record["answer"]))
        return record if dropped.isdisjoint(record) else {sys.intern(k): v for k, v in pairs if k not in dropped}

    decoder = json.JSONDecoder(object_pairs_hook=as_object, parse_float=WrittenNumber, parse_constant=lambda _: None)
    at = 0
    try:
        while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decoder.raw_decode(text, at)
            yield value
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cut |= "escape" in error.msg and '"' not in text[error.pos :]
        cause = (
            "the file is cut off" if cut else f"this is not valid JSON ({error.msg}: {format_value(text[error.pos :])})"
        )
        raise InputError(f"{path}, line {error.lineno}, column {error.colno}: {cause}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply, or has a number that is too long") from error
