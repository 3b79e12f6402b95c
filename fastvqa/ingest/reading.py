"""The types, size limits and message helpers that every file reader shares.

A record is one entry of a user's file, such as a table's row or a JSON object, as a dict by column name.
Its place says where the user can find it, as in "line 7" or "record 12". A bad row is a record that cannot be used.
Readers collect the bad rows instead of stopping at the first, so that `--skip-bad-rows` can leave them out.
"""

import gc
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastvqa.ingest.blocks import Block
from fastvqa.utils.errors import InputError

MAX_BYTES = 2 << 30
MAX_RECORDS = 20_000_000
_MAX_BAD_ROWS_SHOWN = 3
_MAX_CHARACTERS_SHOWN = 60


class BadRowError(InputError):
    """A fault in one record. The message gives only the cause; the code that catches it adds the file and place."""


class NoQuestionsError(InputError):
    """A file that holds something other than questions.

    Attributes:
        is_table: Whether the file has columns, and so may hold questions under names that were not recognised.
    """

    def __init__(self, message: str, is_table: bool = False) -> None:
        super().__init__(message)
        self.is_table = is_table


Fields = dict[str, Any]  # one flat record, by column name
# Each record, or its fault, after its number in the file. In a file of questions, a block may stand for many records
# that are numbered one by one from there.
Records = Iterable[tuple[int, Fields | BadRowError | Block]]


class RecordTable(NamedTuple):
    """Records that are read with one set of columns."""

    columns: list[str]  # every name that occurs in any record, so that all records use the same column for a role
    records: Records
    row_word: str = "record"  # what stands before a record's number in its place
    block_rows: int = 1 << 15  # how many single records may be held at once, to be converted together


class Document(NamedTuple):
    """The content of one file, whatever its format."""

    tables: list[RecordTable]  # several for a workbook's sheets, or for a list of questions beside a list of answers
    typed: bool  # whether the format has numbers and lists of its own, as JSON has and CSV has not
    headerless: bool = False  # whether the column names came from --header
    notes: Sequence[str] = ()  # what was skipped; complete only once all the records have been read


def skip_or_refuse(bad_rows: Sequence[str], skip: bool, any_left: bool) -> list[str]:
    """Return a note that the bad rows were skipped, or raise an error that counts them.

    Args:
        bad_rows: The place and the cause of each bad row. If there are none, there is no note.
        skip: Whether the user gave --skip-bad-rows.
        any_left: Whether there would still be something to work with after skipping them.

    Raises:
        InputError: If there are bad rows, unless both `skip` and `any_left` hold.
    """
    if not bad_rows:
        return []
    count = len(bad_rows)
    examples = bad_rows[:_MAX_BAD_ROWS_SHOWN]
    if skip and any_left:
        return ["\n  ".join([f"skipped: {format_count(count, 'bad row')}", *examples])]
    total = f"{format_count(count, 'row')} in all cannot be used"
    if any_left:
        total += f"; --skip-bad-rows leaves {'it' if count == 1 else 'them'} out"
    raise InputError("\n".join([*examples, total]))


@contextmanager
def garbage_collector_paused() -> Iterator[Callable[[], None]]:
    """Pause Python's garbage collector, and yield a function that resumes it early.

    While questions are read, the collector would go through millions of records again and again, and find nothing.
    """
    was_enabled = gc.isenabled()

    def resume() -> None:
        # If it was off already, whoever turned it off decides when it is on again. That may be another thread.
        if was_enabled:
            gc.enable()

    gc.disable()
    try:
        yield resume
    finally:
        resume()


def check_size(path: object, size: int = 0, records: int = 0) -> None:
    """Refuse a file that unpacks to too many bytes or records."""
    if size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 30} GiB, unpacked; divide it into smaller files")
    if records > MAX_RECORDS:
        raise InputError(f"{path} is past the limit of {MAX_RECORDS:,} records; divide it into smaller files")


def column_advice(columns: Iterable[str], role: str) -> str:
    """Return the end of an error message that tells the user how to choose the column for `role`."""
    advice = f"the columns are {format_list(columns)}; name the right one with --column {role}=NAME"
    if role == "answer":
        advice += " (NAME,NAME,... if each reference has a column)"
    return advice


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 row" or "1,200 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def format_list(names: Iterable[object], limit: int = 20) -> str:
    """Return the first `limit` distinct names with commas between them, and a count of the rest."""
    texts = [str(name)[:_MAX_CHARACTERS_SHOWN] for name in dict.fromkeys(names)]
    listing = ", ".join(texts[:limit])
    if len(texts) > limit:
        listing += f" and {len(texts) - limit:,} more"
    return listing


def format_value(value: object) -> str:
    """Return a short `repr` of a user's value. It is quick however large or deeply nested the value is."""
    if isinstance(value, str):
        return repr(value[:_MAX_CHARACTERS_SHOWN])
    return reprlib.repr(value)[:_MAX_CHARACTERS_SHOWN]
