"""How users' files are to be read, as keywords and as flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fastvqa.ingest.choices import NOTATIONS
from fastvqa.ingest.roles import COLUMN_ROLES, column_name
from fastvqa.utils.errors import InputError

OPTION_VALUES = {
    "matching": ("exact", "vqa", "textvqa"),
    "references": ("votes", "alternatives"),
    "choice_answers": NOTATIONS,
    "choice_predictions": NOTATIONS,
}


@dataclass(frozen=True)
class ReadOptions:
    column: str | Sequence[str] | Mapping[str, str | Sequence[str]] = ()  # "ROLE=NAME", or {role: name}
    header: str | Sequence[str] = ()  # "ROLE,ROLE,...", one for each number of columns
    answer_separator: str | None = None
    matching: str | None = None
    references: str | None = None
    choice_answers: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    choice_predictions: str | None = None
    partial: bool = False

    def __post_init__(self) -> None:
        for name, values in OPTION_VALUES.items():
            if (value := getattr(self, name)) not in (None, *values):
                raise InputError(f"--{name.replace('_', '-')} must be one of {', '.join(values)}, got {value!r}")
        if self.answer_separator == "":
            raise InputError("--answer-separator cannot be empty")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not known; cp1252, cp1251 and gbk are examples") from None

    @cached_property
    def chosen_columns(self) -> dict[str, list[str]]:
        if isinstance(self.column, Mapping):
            pairs = [f"{role}={','.join(_one_or_many(name))}" for role, name in self.column.items()]
        else:
            pairs = _one_or_many(self.column)
        chosen: dict[str, list[str]] = {}
        for pair in pairs:
            role, equals, name = pair.partition("=")
            if not equals or _role(role) not in COLUMN_ROLES:
                raise InputError(f"--column takes ROLE=NAME, got {pair!r}; the roles are {', '.join(COLUMN_ROLES)}")
            chosen.setdefault(_role(role), []).extend(name.split(",") if _role(role) == "choices" else [name])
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
