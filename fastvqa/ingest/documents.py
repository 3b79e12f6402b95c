"""Opens a user's file as tables of flat records, whatever its format.

A file is known by its content: CSV or other delimited text, JSON, JSON Lines, `.xlsx`, Parquet, Arrow, or a pickle or
`.npy` file of plain records. Text and pickles may be gzipped.

Parquet and Arrow are the quickest to read. Large JSON files are quick too if their records have the same fields, and
hold no fractions or nulls. Questions are held in memory, and features are streamed.

Implementation:

The format is recognised from the content, so a suffix is not needed. Its one effect is that text in a .json or .jsonl
file is always taken for JSON. JSON is parsed here, and the other formats go to `columnar`, `workbooks` and
`spreadsheets`.
"""

import codecs
import gzip
import io
import json
import math
import re
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from fastvqa.ingest import columnar, json_runs, spreadsheets, workbooks
from fastvqa.ingest.cells import AnnotatorAnswer, WrittenNumber, is_annotator_record
from fastvqa.ingest.layouts import ObjectWithRepeatedKey, RecordFlattener
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.prediction_layouts import flattener_for
from fastvqa.ingest.reading import Document, NoQuestionsError, check_size, format_value
from fastvqa.ingest.roles import Roles
from fastvqa.utils.errors import InputError, as_input_error
from fastvqa.utils.pickles import load_plain

GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
_GZIP_SIGNATURE = b"\x1f\x8b"
_ZIP_SIGNATURE = b"PK\x03\x04"  # an .xlsx workbook is a zip archive
_OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_NPY_OR_PICKLE_SIGNATURE = re.compile(rb"\x93NUMPY|\x80[\x02-\x05]")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[]["{]|[{[]\s*$)')  # a bracket alone might begin a table's title
_NOT_SPACE = re.compile(r"\S")
_READ_SIZE = 1 << 16  # bytes; the memory of so small a piece is used again for the next

# These fields are dropped while parsing, so that the questions of GQA and CLEVR fit in memory.
_BULKY_KEYS = ("groups", "types", "semantic", "semanticStr", "entailed", "equivalent", "fullAnswer", "program")
_shared_annotator_answer = lru_cache(maxsize=1 << 18)(AnnotatorAnswer)  # one object for each text, to save memory


def open_binary(path: Path) -> IO[bytes]:
    """Open a file for reading bytes. A gzipped file is unpacked on the way, whatever its name."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is expected")
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP_SIGNATURE
    if is_gzipped:
        return gzip.open(path)  # type: ignore[return-value]
    return path.open("rb")


def read_bytes(path: Path) -> bytes:
    """Return a file's unpacked content. A file past the size limit is refused before all of it is in memory."""
    check_size(path, path.stat().st_size)
    content = io.BytesIO()
    with as_input_error(path, *GZIP_ERRORS), open_binary(path) as file:
        while piece := file.read(_READ_SIZE):
            content.write(piece)
            check_size(path, content.tell())
    return content.getvalue()


def open_document(path: Path, options: ReadOptions, roles: Roles) -> Document:
    """Open a Parquet, Arrow, Excel, pickle, NumPy, JSON, JSON Lines or delimited text file.

    Args:
        path: The file.
        options: The user's options, of which the encoding, the header and the answer separator matter here.
        roles: Recognises the column names, which is how a header row or a nested record is found.
    """
    with as_input_error(path, *GZIP_ERRORS), open_binary(path) as file:
        signature = file.read(8)
    if signature.startswith(columnar.SIGNATURES):
        return columnar.open_columnar(path, signature, roles)
    if signature.startswith(_ZIP_SIGNATURE):
        return workbooks.open_workbook(read_bytes(path), path, roles, options)
    if signature.startswith(_OLD_OFFICE_SIGNATURE):
        raise InputError(f"{path} is an old .xls workbook, or has a password; save it as .xlsx or as CSV")
    if _NPY_OR_PICKLE_SIGNATURE.match(signature):
        return _open_pickle(read_bytes(path), path, roles)

    text = decode(read_bytes(path), path, options.encoding)
    if re.match(r"\s*```", text):
        raise InputError(f"{path} begins with Markdown's code fence; delete the lines that hold ```")
    is_json = path.suffix.lower() in (".json", ".jsonl") or _JSON_START.match(text)
    if not is_json:
        return spreadsheets.open_text(text, path, roles, options)
    dropped_keys = frozenset(key for key in _BULKY_KEYS if not roles.columns([key]))  # unless --column names one
    if len(text) > json_runs.MIN_LENGTH and not roles.for_predictions:
        document = _open_json_with_runs(text, path, roles, dropped_keys)
        if document is not None:
            return document
    values = json_values(text, path, dropped_keys, keeps_minus_infinity=roles.for_predictions)
    return flattener_for(path, roles).document(list(values))


def _open_json_with_runs(text: str, path: Path, roles: Roles, dropped_keys: frozenset[str]) -> Document | None:
    """Open a large JSON file, with its runs of like records as blocks.

    Return None if the file has a fault, which `json_values` describes better, or if a run was not read as records
    after all, as in {"question": [...], "answer": [{"id": 1, "answer": "red"}, ...]}.
    """
    flattener = RecordFlattener(path, roles)
    parser = json_runs.RunParser(text, _json_decoder(dropped_keys), flattener.is_record)
    try:
        document = flattener.document(parser.values())
    except (InputError, RecursionError, ValueError):
        return None
    return document if flattener.run_count == parser.run_count else None


def _open_pickle(content: bytes, path: Path, roles: Roles) -> Document:
    """Open a pickle or a .npy file without running any code from it."""
    try:
        return flattener_for(path, roles).document([load_plain(content, str(path))])
    except InputError as error:
        # Pickles of all kinds lie beside a data set's questions, and one that cannot be read may be passed over.
        raise NoQuestionsError(str(error), is_table=True) from error


def decode(content: bytes, path: Path, encoding: str | None = None) -> str:
    """Return a file's content as text: UTF-8, unless it has a byte-order mark or the user gave `encoding`.

    A byte-order mark overrules `encoding`.
    """
    detected = json.detect_encoding(content[:4])
    if not encoding or detected != "utf-8":
        encoding = detected
    is_code_page = not codecs.lookup(encoding).name.startswith("utf")
    if is_code_page and not content.isascii() and _is_utf8(content):
        raise InputError(
            f"{path} is UTF-8, which --encoding {encoding} would garble; "
            "save all the files as UTF-8, and leave that flag out"
        )
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not {encoding.upper()}. Save it as UTF-8, or name its code page with "
            "--encoding: cp1252 is Excel's in western Europe and the Americas"
        ) from error


def _is_utf8(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True


def json_values(
    text: str, path: Path, dropped_keys: frozenset[str] = frozenset(), keeps_minus_infinity: bool = False
) -> Iterator[Any]:
    """Yield the one value of a JSON file, or each value of a JSON Lines file.

    A number with a fraction is kept as a `WrittenNumber`, and NaN and Infinity become None. An object that is only an
    annotator's answer is shortened to an `AnnotatorAnswer`. Objects lose the fields in `dropped_keys`.
    -Infinity, which is the logarithm of a probability of 0, is kept on request.
    """
    decoder = _json_decoder(dropped_keys, keeps_minus_infinity)
    position = 0
    try:
        while next_value := _NOT_SPACE.search(text, position):
            value, position = decoder.raw_decode(text, next_value.start())
            yield value
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, column {error.colno}: {_json_fault(error, text)}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply, or has a number that is too long") from error


def _json_decoder(dropped_keys: frozenset[str], keeps_minus_infinity: bool = False) -> json.JSONDecoder:
    """Return the decoder that gives values as `json_values` describes them."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | AnnotatorAnswer:
        record = dict(pairs)
        if len(record) < len(pairs):
            return ObjectWithRepeatedKey(pairs)
        if "answer" in record and is_annotator_record(record):
            return _shared_annotator_answer(str(record["answer"]))
        if dropped_keys.isdisjoint(record):
            return record
        return {sys.intern(key): value for key, value in pairs if key not in dropped_keys}

    constants = {"-Infinity": -math.inf} if keeps_minus_infinity else {}
    return json.JSONDecoder(object_pairs_hook=build_object, parse_float=WrittenNumber, parse_constant=constants.get)


def _json_fault(error: json.JSONDecodeError, text: str) -> str:
    """Return the cause of a JSON error for the user, telling a truncated file from a mistake inside it."""
    rest = text[error.pos :]
    ends_between_values = not rest.strip()
    ends_inside_text = error.msg.startswith("Unterminated") or ("escape" in error.msg and '"' not in rest)
    if ends_between_values or ends_inside_text:
        return "the file is cut off; copy or download it again"
    return f"this is not valid JSON ({error.msg}: {format_value(rest)})"
