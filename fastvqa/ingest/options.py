"""How users' files are to be read, as keywords and as flags."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fastvqa.ingest.roles import COLUMN_ROLES, column_name
from fastvqa.utils.errors import InputError

MATCHINGS = ("exact", "vqa")


@dataclass(frozen=True)
class ReadOptions:
    column: str | Sequence[str] | Mapping[str, str] = ()  # "ROLE=NAME", or {role: name}
    header: str | Sequence[str] = ()  # "ROLE,ROLE,...", one for each number of columns
    answer_separator: str | None = None
    matching: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        if self.matching not in (None, *MATCHINGS):
            raise InputError(f"--matching must be exact or vqa, got {self.matching!r}")
        if self.answer_separator == "":
            raise InputError("--answer-separator cannot be empty")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not known; cp1252, cp1251 and gbk are examples") from None

    @cached_property
    def chosen_columns(self) -> dict[str, list[str]]:
        if isinstance(self.column, Mapping):
            pairs = [f"{role}={name}" for role, name in self.column.items()]
        else:
            pairs = _one_or_many(self.column)
        chosen: dict[str, list[str]] = {}
        for pair in pairs:
            role, equals, name = pair.partition("=")
            if not equals or _role(role) not in COLUMN_ROLES:
                raise InputError(f"--column takes ROLE=NAME, got {pair!r}; the roles are {', '.join(COLUMN_ROLES)}")
            chosen.setdefault(_role(role), []).append(name)
        return chosen

    @cached_property
    def headers(self) -> dict[int, list[str]]:
        """The names for a table without a header, by its number of columns."""
        headers: dict[int, list[str]] = {}
        for header in _one_or_many(self.header):
            names = [name.strip() for name in header.split(",")]
            if len(names) < 2 or len(names) in headers:
                raise InputError(
                    f"--header takes names such as image,question,answer, once for each number of columns; "
                    f"got {header!r}"
                )
            headers[len(names)] = [f"column {place}" if n in ("", "-", "_") else n for place, n in enumerate(names, 1)]
        return headers


def _one_or_many(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _role(name: str) -> str:
    name = column_name(name)
    return {"question_id": "id", "answers": "answer", "image_id": "image"}.get(name, name)


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("reading files")
    flags.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help=f"the column that has a role; ROLE= gives it to none. The roles are {', '.join(COLUMN_ROLES)}",
    )
    flags.add_argument(
        "--header",
        action="append",
        default=[],
        metavar="ROLE,ROLE,...",
        help="the columns of tables that have no header, with _ for one to leave out; once for each number of columns",
    )
    flags.add_argument("--answer-separator", metavar="TEXT", help="what stands between several answers in one cell")
    flags.add_argument(
        "--matching",
        choices=MATCHINGS,
        help="exact ignores only case and spacing; vqa also punctuation, articles and number words. "
        "By default, vqa for annotators' records or ten answers to a question",
    )
    flags.add_argument("--encoding", metavar="NAME", help="the code page of files that are not Unicode, such as cp1252")
    flags.add_argument(
        "--skip-bad-rows", action="store_true", help="leave out rows that cannot be used, and count them"
    )
