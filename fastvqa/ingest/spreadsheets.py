"""Tables as users save them: rows of text cells, under a header that may follow a title."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fastvqa.ingest import reading
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import BadRowError, Document, Fields, NoQuestionsError, Records, RecordTable, format_list
from fastvqa.ingest.roles import Roles, column_name, image_table_columns
from fastvqa.utils.errors import InputError

_SEPARATORS = ("\t", "|", ";", ",")
TITLE_ROWS = 20
CellRows = Iterable[tuple[int, list[str]]]  # each with the number of its first line


def header_score(cells: Sequence[str], roles: Roles) -> int:
    """The number of roles that a row names, or 0 if it cannot be the header."""
    names = [cell[:200] for cell in cells]
    columns = roles.columns(names)
    if "question" in columns or (roles.answer in columns and ("id" in columns or "image" in columns)):
        return len(columns)
    return int(roles.answer == "answer" and bool(image_table_columns(names)))


def missing_header_error(where: object, cells: Sequence[str], roles: Roles, options: ReadOptions) -> InputError:
    if not cells:
        return NoQuestionsError(f"{where} has no questions: it is empty")
    needed = "question" if roles.answer == "answer" else "prediction"
    message = (
        f"{where} has no header that names the {needed}s; its first row has the cells {format_list(map(repr, cells))}"
    )
    if options.headers and len(cells) > 1:
        return InputError(
            f"{message}. No --header has {len(cells)} names; add one that has. If rows end in any number of answers, "
            "name that column twice, as in --header id,answer,answer"
        )
    return NoQuestionsError(
        f"{message}. If those are the columns' names, give their roles, as in --column {needed}=NAME. "
        "If the file has no header, give one, as in --header image,question,answer",
        is_table=len(cells) > 1,
    )


def _trimmed(header: Sequence[str]) -> list[str]:
    """Without the nameless columns that a spreadsheet may leave at the end."""
    width = max(index for index, name in enumerate(header) if column_name(name)) + 1
    return [name.strip() for name in header[:width]]


def table_from_rows(
    header: list[str], rows: CellRows, path: Path, unit: str, notes: list[str], inherited: Fields, is_open: bool = False
) -> RecordTable:
    """If it `is_open`, the last column takes all the cells that are left, as a list."""
    names = _trimmed(header)
    width, plain = len(names), [column_name(name) for name in names]
    if twice := [name for name, count in Counter(plain).items() if name and count > 1]:
        raise InputError(f"{path}: the header has two columns named {twice[0]!r}")

    def records() -> Records:
        lowered, repeats = {name.lower() for name in names}, 0  # a quick first test for a repeated header
        for number, cells in rows:
            if not "".join(cells).strip():
                continue
            cells += [""] * (width - len(cells))
            record, last = dict(zip(names, cells, strict=False), **inherited), cells[width - 1].strip().lower()
            if last in lowered and sorted(again := [column_name(c[:200]) for c in cells[:width]]) == sorted(plain):
                if again != plain:
                    raise InputError(f"{path}, {unit} {number}: a second header has the columns in another order")
                repeats += 1
            elif len(cells) == width or not "".join(cells[width:]).strip():
                yield f"{unit} {number}", record
            elif is_open:
                yield f"{unit} {number}", record | {names[-1]: cells[width - 1 :]}
            else:
                cause = f"{len(cells)} cells under {width} columns; put quotes around text that holds the separator"
                yield f"{unit} {number}", BadRowError(cause)
        if repeats:
            notes.append(f"skipped: {reading.format_count(repeats, 'repeated header row')} in {path.name}")

    return RecordTable([*names, *inherited], records())


def open_text(text: str, path: Path, roles: Roles, options: ReadOptions) -> Document:
    """The header decides the separator."""
    csv.field_size_limit(2**31 - 1)
    reading.check_size(path, 0, max(text.count("\n"), text.count("\r")))
    lines = io.StringIO(text, newline="").readlines()
    filled = list(islice((at for at, line in enumerate(lines) if line.strip(' \t\r\n,;|"')), TITLE_ROWS))
    if not filled:
        raise missing_header_error(path, [], roles, options)
    split = partial(csv.reader, skipinitialspace=True)
    rows = {(at, mark): next(split([lines[at]], delimiter=mark)) for at in filled for mark in _SEPARATORS}
    start, separator = max(rows, key=lambda key: header_score(rows[key], roles))
    names = rows[start, separator]
    score = header_score(names, roles)
    # A cell that says "text" or "question" may be an answer, so alone it makes a header only at the top.
    has_header = score > 1 or (score == 1 and start == filled[0] and len(names) not in options.headers)
    if not has_header:  # then the separator is one that divides every row
        start = filled[0]
        dividing = [mark for mark in _SEPARATORS if all(len(rows[at, mark]) > 1 for at in filled)]
        separator = dividing[0] if dividing else max(_SEPARATORS, key=lambda mark: len(rows[start, mark]))
        open_headers = (header for header in options.headers.values() if _is_open(header, separator, options))
        if not (names := options.headers.get(len(rows[start, separator])) or next(open_headers, [])):
            raise missing_header_error(path, rows[start, separator], roles, options)
    is_open = _is_open(names, separator, options) and (not has_header or separator == options.answer_separator)
    names = list(dict.fromkeys(names)) if is_open and not has_header else names
    notes: list[str] = []
    body = _text_rows(lines, start + has_header, separator, len(_trimmed(names)), path)
    return Document([table_from_rows(names, body, path, "line", notes, {}, is_open)], False, not has_header, notes)


def _is_open(names: list[str], separator: str, options: ReadOptions) -> bool:
    """Whether a row may end in any number of answers."""
    is_repeated = len(names) > 1 and names[-2] == names[-1]
    return column_name(names[-1]) in ("answer", "answers") and (is_repeated or separator == options.answer_separator)


def _has_bare_quotes(lines: list[str], separator: str, width: int) -> bool:
    """Tabs and bars are often written with no quoting. Each line is then a whole row, whatever quotes it holds."""
    if separator not in "\t|" or any(line.count(separator) != width - 1 for line in lines if line.strip()):
        return False
    cells = (cell.strip() for line in lines if '"' in line for cell in line.split(separator))
    return any(cell.startswith('"') and not re.fullmatch('"(?:[^"]|"")*+"', cell) for cell in cells)


def _text_rows(lines: list[str], start: int, separator: str, width: int, path: Path) -> CellRows:
    quoting: Any = csv.QUOTE_NONE if _has_bare_quotes(lines[start:], separator, width) else csv.QUOTE_MINIMAL
    reader = csv.reader(lines[start:], delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    at = start
    try:
        for cells in reader:
            end = start + reader.line_num
            is_stray = end > at + 1 and (separator in "\t|" or '"' in lines[at].rstrip().split(separator))
            if is_stray and all(lines[line].count(separator) == width - 1 > 0 for line in (at, at + 1)):
                raise csv.Error("it would join rows into one cell")
            if len(cells) < width and "".join(cells).strip() and not lines[end - 1].endswith(("\n", "\r")):
                raise InputError(f"{path}, line {at + 1}: the file is cut off, after {len(cells)} of {width} cells")
            yield at + 1, cells
            at = end
    except csv.Error as error:
        raise InputError(
            f"{path}, line {at + 1}: a quote is misplaced or never closed, or the file is cut off ({error}). "
            'Put a cell that holds a quote in quotes, and write its own as ""'
        ) from error
