"""One reading of a set of files, and the account of it that the user is given."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.roles import QUESTION_NAMES, Roles
from fastvqa.utils.errors import InputError

MAX_BYTES = 2 << 30
MAX_RECORDS = 20_000_000
_SHOWN = 3  # bad rows


class BadRowError(InputError):
    """What is wrong with one row. Whoever catches it knows the place."""


class NoQuestionsError(InputError):
    """A file that holds something else. `is_table` if it has columns, which might only lack their names."""

    def __init__(self, message: str, is_table: bool = False) -> None:
        super().__init__(message)
        self.is_table = is_table


Record = dict[str, Any]
Records = Iterable[tuple[str, Record | BadRowError]]  # each with its place in the file


class Reading:
    def __init__(self, options: ReadOptions | None = None, names: Mapping[str, str] = QUESTION_NAMES) -> None:
        self.options = options or ReadOptions()
        self.roles = Roles(names, self.options.chosen_columns)
        self.notes: list[str] = []
        self.columns: dict[str, None] = {}  # all that were seen, in order
        self.keep_picture: Callable[[str, bytes], None] = lambda key, content: None
        self.embedded: set[str] = set()  # the keys of pictures that came inside a file
        self.headerless: set[Path] = set()  # the files to which --header gave their names
        self._bad: list[str] = []
        self._bad_count = 0

    def reject(self, where: str, cause: object) -> None:
        self._bad_count += 1
        if len(self._bad) < _SHOWN:
            self._bad.append(f"{where}: {cause}")

    def settle(self, usable: bool = True) -> None:
        """Refuses all bad rows so far at once, or notes that they were skipped. `usable` is whether any row is left."""
        count, bad = self._bad_count, self._bad
        self._bad, self._bad_count = [], 0
        if not count:
            return
        if usable and self.options.skip_bad_rows:
            self.notes.append(f"skipped: {counted(count, 'bad row')}" + "".join(f"\n  {row}" for row in bad))
            return
        advice = f"; --skip-bad-rows leaves {'it' if count == 1 else 'them'} out" if usable else ""
        raise InputError("\n".join([*bad, f"{counted(count, 'row')} in all cannot be used{advice}"]))

    def advice(self, role: str) -> str:
        return f"the columns are {listed(self.columns)}; name the right one with --column {role}=NAME"

    def check_chosen_columns(self, *others: "Reading") -> None:
        """A `--column` that no file has is a slip, and the usual names must not stand in for it."""
        seen = [name for reading in (self, *others) for name in reading.columns]
        for role, names in self.roles.chosen.items():
            if any(names) and not any(self.roles.is_chosen(role, name) for name in seen):
                name = self.options.chosen_columns[role][0]
                raise InputError(f"--column {role}={name}: no file has that column; they have {listed(seen)}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[object], most: int = 20) -> str:
    texts = [str(name)[:60] for name in dict.fromkeys(names)]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def shown(value: object) -> str:
    """Short, and quick however large or deep the value is."""
    return repr(value[:60]) if isinstance(value, str) else reprlib.repr(value)[:60]


def check_size(path: object, size: int, records: int = 0) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 30} GiB, unpacked")
    if records > MAX_RECORDS:
        raise InputError(f"{path} is past the limit of {MAX_RECORDS:,} records")
