"""Reads tables as people save them: rows of text cells under a header, perhaps with a title above it.

A table may have commas, semicolons, tabs or `|` between its cells, a title, empty rows and repeated headers. Cells stay
text, so `NA`, `007` and `1.50` are answers like any other. A list in a cell, such as `["red", "dark red"]`, is read as
several answers.

A workbook's numbers and times are read as the sheet shows them, though never rounded, and its dates as 2026-03-01. A
cell that is merged over several rows stands in each.

No encoding is guessed. `--encoding` applies to every text file without a byte-order mark, and a UTF-8 file that it
would garble is refused.

Implementation:

`open_text` reads CSV and other delimited text. The functions that find the header and build the records also serve
Excel workbooks. A role is what a column is used for, such as `question` or `answer`, and is known by the column's name.

In an open-ended table, a row may end in any number of answers, which all go to the last column as a list.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import (
    BadRowError,
    Document,
    Fields,
    NoQuestionsError,
    Records,
    RecordTable,
    check_size,
    format_count,
    format_list,
)
from fastvqa.ingest.roles import Roles, column_name, image_table_columns
from fastvqa.utils.errors import InputError

MAX_HEADER_ROW = 20  # the header is looked for among this many rows that are not blank
CellRows = Iterable[tuple[int, list[str]]]  # each row's cells, after the number of its first line

_SEPARATORS = ("\t", "|", ";", ",")  # where several fit equally well, the first is taken
_OFTEN_UNQUOTED = ("\t", "|")  # files with these separators are often written with no quoting
_BLANK_CHARACTERS = ' \t\r\n,;|"'
_QUOTED_CELL = re.compile('"(?:[^"]|"")*+"')
_MAX_NAME_LENGTH = 200  # only this much of a cell is read as a possible column name

_FirstRows = dict[tuple[int, str], list[str]]  # a file's first lines as cells, by the line's index and the separator


def header_score(cells: Sequence[str], roles: Roles) -> int:
    """Return the number of roles that a row's cells name, or 0 if the row cannot be the header.

    A header must name the questions, or else the answers together with an id or an image, or else the grades of
    --column score=. The header of a table of image ids and file names scores 1.
    """
    names = [cell[:_MAX_NAME_LENGTH] for cell in cells]
    columns = roles.columns(names)
    has_keyed_answers = roles.answer_role in columns and ("id" in columns or "image" in columns)
    if "question" in columns or has_keyed_answers or "score" in columns:
        return len(columns)
    if not roles.for_predictions and image_table_columns(names):
        return 1
    return 0


def missing_header_error(where: object, first_row: Sequence[str], roles: Roles, options: ReadOptions) -> InputError:
    """Return the error for a table in which no header was found, and which no --header fits."""
    needed = "prediction" if roles.for_predictions else "question"
    if not first_row:
        return NoQuestionsError(f"{where} has no {needed}s: it is empty")
    cells = format_list(map(repr, first_row))
    problem = f"{where} has no header that names the {needed}s; its first row has the cells {cells}"
    if options.headers and len(first_row) > 1:
        return InputError(
            f"{problem}. No --header has {len(first_row)} names; add one that has. If rows end in any number of "
            "answers, name that column twice, as in --header id,answer,answer"
        )
    usual_roles = ("id", needed) if roles.for_predictions else ("image", needed, "answer")
    flags = " ".join(f"--column {role}=NAME" for role in usual_roles)
    return NoQuestionsError(
        f"{problem}. If those are the columns' names, give their roles, as in {flags}. "
        "If the file has no header, give one, as in --header image,question,answer",
        is_table=len(first_row) > 1,
    )


def _column_names(header: Sequence[str]) -> list[str]:
    """Return a header's stripped names, without the nameless columns that a spreadsheet may leave at the end."""
    last_named = max(index for index, name in enumerate(header) if column_name(name))
    return [name.strip() for name in header[: last_named + 1]]


def table_from_rows(
    header: list[str],
    rows: CellRows,
    path: Path,
    *,
    row_word: str,
    notes: list[str],
    inherited: Fields,
    is_open_ended: bool = False,
) -> RecordTable:
    """Return the records of the rows under a header. Blank rows and repeats of the header are skipped.

    Args:
        header: The column names.
        rows: The rows below the header. They are read only when the records are.
        path: The file, for messages.
        row_word: What stands before a row's number in a message, such as "line".
        notes: A list to which a note on skipped rows is added, after the last record.
        inherited: Fields that every record gets.
        is_open_ended: Whether the last column takes all the remaining cells of a row.
    """
    names = _column_names(header)
    width = len(names)
    normal_names = [column_name(name) for name in names]
    _check_distinct(normal_names, path)
    lower_names = {name.lower() for name in names}

    def is_repeated_header(cells: list[str], number: int) -> bool:
        normal_cells = [column_name(cell[:_MAX_NAME_LENGTH]) for cell in cells[:width]]
        if normal_cells != normal_names and sorted(normal_cells) == sorted(normal_names):
            raise InputError(
                f"{path}, {row_word} {number}: a second header has the columns in another order; "
                "put all rows in one order"
            )
        return normal_cells == normal_names

    def records() -> Records:
        repeated_headers = 0
        for number, cells in rows:
            if not "".join(cells).strip():
                continue
            cells += [""] * (width - len(cells))
            ends_in_column_name = cells[width - 1].strip().lower() in lower_names  # spares most rows the full test
            if ends_in_column_name and is_repeated_header(cells, number):
                repeated_headers += 1
                continue
            record: Fields = dict(zip(names, cells, strict=False), **inherited)
            if len(cells) == width or not "".join(cells[width:]).strip():
                yield number, record
            elif is_open_ended:
                yield number, record | {names[-1]: cells[width - 1 :]}
            else:
                cause = f"{len(cells)} cells under {width} columns; put quotes around text that holds the separator"
                yield number, BadRowError(cause)
        if repeated_headers:
            notes.append(f"skipped: {format_count(repeated_headers, 'repeated header row')} in {path.name}")

    return RecordTable([*names, *inherited], records(), row_word)


def _check_distinct(names: list[str], path: Path) -> None:
    """Refuse a header in which two columns have the same name."""
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise InputError(f"{path}: the header has two columns named {repeated[0]!r}; rename or delete one")


def open_text(text: str, path: Path, roles: Roles, options: ReadOptions) -> Document:
    """Open delimited text as one table.

    The first lines are tried with every separator. The line and the separator that give the best header are taken.
    """
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole image in base64
    check_size(path, records=max(text.count("\n"), text.count("\r")))
    lines = io.StringIO(text, newline="").readlines()
    first_rows = _split_first_lines(lines)
    if not first_rows:
        raise missing_header_error(path, [], roles, options)
    top_line = min(index for index, _ in first_rows)

    header_line, separator = max(first_rows, key=lambda key: header_score(first_rows[key], roles))
    names = first_rows[header_line, separator]
    score = header_score(names, roles)
    # A row with one known name, such as "text", may be data. It is the header only at the top, and if no --header fits.
    is_weak_header = score == 1 and header_line == top_line and len(names) not in options.headers
    has_header = score > 1 or is_weak_header
    if has_header:
        body_start = header_line + 1
        is_open_ended = separator == options.answer_separator and _is_open_ended(names, separator, options)
    else:
        body_start = top_line
        separator = _separator_without_header(first_rows, top_line)
        names = _given_header(first_rows[top_line, separator], separator, options)
        if not names:
            raise missing_header_error(path, first_rows[top_line, separator], roles, options)
        is_open_ended = _is_open_ended(names, separator, options)
        if is_open_ended:
            names = list(dict.fromkeys(names))  # id,answer,answer has two columns

    notes: list[str] = []
    rows = _parse_rows(lines, body_start, separator, len(_column_names(names)), path)
    table = table_from_rows(names, rows, path, row_word="line", notes=notes, inherited={}, is_open_ended=is_open_ended)
    return Document([table], typed=False, headerless=not has_header, notes=notes)


def _split_first_lines(lines: list[str]) -> _FirstRows:
    """Split each of the first lines that are not blank into cells, once with each separator."""
    filled = (index for index, line in enumerate(lines) if line.strip(_BLANK_CHARACTERS))
    rows = {}
    for index in islice(filled, MAX_HEADER_ROW):
        for separator in _SEPARATORS:
            rows[index, separator] = next(csv.reader([lines[index]], delimiter=separator, skipinitialspace=True))
    return rows


def _separator_without_header(first_rows: _FirstRows, top_line: int) -> str:
    """Return the first separator that divides all the first lines, or else the one that most divides the top line."""
    indices = {index for index, _ in first_rows}
    for separator in _SEPARATORS:
        if all(len(first_rows[index, separator]) > 1 for index in indices):
            return separator
    return max(_SEPARATORS, key=lambda separator: len(first_rows[top_line, separator]))


def _given_header(first_row: list[str], separator: str, options: ReadOptions) -> list[str]:
    """Return the --header with a name for each cell of `first_row`, or else an open-ended one, or no names."""
    if len(first_row) in options.headers:
        return options.headers[len(first_row)]
    return next((names for names in options.headers.values() if _is_open_ended(names, separator, options)), [])


def _is_open_ended(names: list[str], separator: str, options: ReadOptions) -> bool:
    """Return whether the last column is the answers', and is named twice or is divided by the table's own separator."""
    if column_name(names[-1]) not in ("answer", "answers"):
        return False
    is_named_twice = len(names) > 1 and names[-2] == names[-1]
    return is_named_twice or separator == options.answer_separator


def _parse_rows(lines: list[str], start: int, separator: str, width: int, path: Path) -> CellRows:
    """Yield the rows in `lines[start:]` of a table with `width` columns. A quoted cell may span several lines."""
    quoting: Any = csv.QUOTE_NONE if _quotes_are_text(lines[start:], separator, width) else csv.QUOTE_MINIMAL
    reader = csv.reader(lines[start:], delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    row_start = start  # the index of the current row's first line
    try:
        for cells in reader:
            row_end = start + reader.line_num
            if row_end > row_start + 1 and _quote_joins_rows(lines[row_start], lines[row_start + 1], separator, width):
                raise csv.Error("it would join rows into one cell")
            is_short = len(cells) < width and "".join(cells).strip()
            if is_short and not lines[row_end - 1].endswith(("\n", "\r")):
                raise InputError(
                    f"{path}, line {row_start + 1}: the file is cut off, after {len(cells)} of {width} cells; "
                    "complete or delete that line"
                )
            yield row_start + 1, cells
            row_start = row_end
    except csv.Error as error:
        raise InputError(
            f"{path}, line {row_start + 1}: a quote is misplaced or never closed, or the file is cut off ({error}). "
            'Put a cell that holds a quote in quotes, and write its own as ""'
        ) from error


def _quotes_are_text(lines: list[str], separator: str, width: int) -> bool:
    """Return whether the file was written with no quoting, so that its quote marks belong to the cells' text.

    That is so if every line is a whole row, and some cell begins with a quote without being properly quoted.
    """
    if separator not in _OFTEN_UNQUOTED:
        return False
    if any(line.count(separator) != width - 1 for line in lines if line.strip()):
        return False
    lines_with_quotes = (line for line in lines if '"' in line)
    cells = (cell.strip() for line in lines_with_quotes for cell in line.split(separator))
    return any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)


def _quote_joins_rows(line: str, next_line: str, separator: str, width: int) -> bool:
    """Return whether a quoted cell that runs from `line` into `next_line` is really a stray quote between two rows."""
    has_lone_quote = '"' in line.rstrip().split(separator)  # a cell that is only a quote, such as a ditto mark
    may_be_stray = separator in _OFTEN_UNQUOTED or has_lone_quote
    both_are_whole_rows = width > 1 and line.count(separator) == next_line.count(separator) == width - 1
    return may_be_stray and both_are_whole_rows
