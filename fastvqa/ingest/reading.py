"""What every stage of reading shares: records, bad rows, limits, and the wording of messages."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fastvqa.utils.errors import InputError

MAX_BYTES = 2 << 30
MAX_RECORDS = 20_000_000
_BAD_ROWS_SHOWN = 3


class BadRowError(InputError):
    """What is wrong with one row. Whoever catches it knows the place."""


class NoQuestionsError(InputError):
    """A file that holds something else. `is_table` if it has columns, which might only lack their names."""

    def __init__(self, message: str, is_table: bool = False) -> None:
        super().__init__(message)
        self.is_table = is_table


Fields = dict[str, Any]  # one flat record, by the names of its columns
Records = Iterable[tuple[str, Fields | BadRowError]]  # each with its place in the file


class RecordTable(NamedTuple):
    columns: list[str]  # of all its records, so that each role is given once
    records: Records


class Document(NamedTuple):
    tables: list[RecordTable]  # one, but for a workbook's sheets, or a list of questions beside one of answers
    typed: bool  # whether the format has numbers and lists of its own
    headerless: bool = False  # whether --header named its columns
    notes: Sequence[str] = ()  # on what was passed over; whole once the records have been read


def skip_or_refuse(bad_rows: Sequence[str], skip: bool, any_left: bool) -> list[str]:
    """The note that the rows were skipped, or else an error that counts them all."""
    if not bad_rows:
        return []
    count, first = len(bad_rows), bad_rows[:_BAD_ROWS_SHOWN]
    if skip and any_left:
        return ["\n  ".join([f"skipped: {format_count(count, 'bad row')}", *first])]
    remedy = f"; --skip-bad-rows leaves {'it' if count == 1 else 'them'} out" if any_left else ""
    raise InputError("\n".join([*first, f"{format_count(count, 'row')} in all cannot be used{remedy}"]))


def column_advice(columns: Iterable[str], role: str) -> str:
    return f"the columns are {format_list(columns)}; name the right one with --column {role}=NAME"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[object], most: int = 20) -> str:
    texts = [str(name)[:60] for name in dict.fromkeys(names)]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def format_value(value: object) -> str:
    """Short, and quick however large or deep the value is."""
    return repr(value[:60]) if isinstance(value, str) else reprlib.repr(value)[:60]


def check_size(path: object, size: int, records: int = 0) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 30} GiB, unpacked")
    if records > MAX_RECORDS:
        raise InputError(f"{path} is past the limit of {MAX_RECORDS:,} records")
