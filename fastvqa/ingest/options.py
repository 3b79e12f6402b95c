"""The options that say how a user's files are to be read. Each is a keyword of `api` and a flag of the commands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fastvqa.ingest.choices import NOTATIONS
from fastvqa.ingest.roles import COLUMN_ROLES, ROLES_OF_SEVERAL_COLUMNS, column_name
from fastvqa.utils.errors import InputError

OPTION_VALUES = {
    "matching": ("exact", "vqa", "textvqa", "contains"),
    "references": ("votes", "alternatives", "set"),
    "choice_answers": NOTATIONS,
    "choice_predictions": NOTATIONS,
}
_ROLE_SYNONYMS = {"question_id": "id", "answers": "answer", "image_id": "image"}
_UNNAMED_COLUMN = ("", "-", "_")  # in --header, these stand for a column that is not needed


@dataclass(frozen=True)
class ReadOptions:
    """How to read files of questions, annotations and predictions.

    A role is what a column is used for, such as `question` or `answer`. An option that is None is detected from the
    file, or has its usual value.

    Attributes:
        column: The column for some roles, as "ROLE=NAME", a list of such texts, or {role: name}. An empty name gives
            the role to no column.
        header: The column names of a table that has no header, as "NAME,NAME,...". Give a list for several files
            with different numbers of columns.
        answer_separator: The text that divides several answers, or several choices, in one cell.
        matching: How an answer is compared with a reference: "exact", "vqa", "textvqa" or, for another model's
            sentences, "contains".
        references: Whether a question's several references are annotators' "votes", "alternatives" that are each
            right in full, or a "set" that is right only as a whole.
        choice_answers: How the references name their choices: "text", "letter", "from-0" or "from-1".
        encoding: The code page of text files that are not Unicode, such as "cp1252".
        skip_bad_rows: Whether to leave out the rows that cannot be used, instead of refusing the file.
        choice_predictions: As `choice_answers`, for a file of predictions.
        partial: Whether to leave out the questions that have no prediction, instead of counting them as wrong.
    """

    column: str | Sequence[str] | Mapping[str, str | Sequence[str]] = ()
    header: str | Sequence[str] = ()
    answer_separator: str | None = None
    matching: str | None = None
    references: str | None = None
    choice_answers: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    choice_predictions: str | None = None
    partial: bool = False

    def __post_init__(self) -> None:
        for name, allowed in OPTION_VALUES.items():
            value = getattr(self, name)
            if value is not None and value not in allowed:
                raise InputError(f"--{name.replace('_', '-')} must be one of {', '.join(allowed)}, got {value!r}")
        if self.matching == "contains" and self.references == "set":
            raise InputError("--matching contains cannot tell what else a sentence lists, as --references set needs")
        if self.answer_separator == "":
            raise InputError("--answer-separator cannot be empty")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not known; cp1252, cp1251 and gbk are examples") from None

    @cached_property
    def chosen_columns(self) -> dict[str, list[str]]:
        """The column names that `column` gives, by role."""
        if isinstance(self.column, Mapping):
            assignments = [f"{role}={','.join(_as_texts(names))}" for role, names in self.column.items()]
        else:
            assignments = _as_texts(self.column)
        chosen: dict[str, list[str]] = {}
        for assignment in assignments:
            written_role, equals_sign, name = assignment.partition("=")
            role = column_name(written_role)
            role = _ROLE_SYNONYMS.get(role, role)
            if not equals_sign or role not in COLUMN_ROLES:
                raise InputError(
                    f"--column takes ROLE=NAME, got {assignment!r}; the roles are {', '.join(COLUMN_ROLES)}"
                )
            # For any other role, a comma may be part of the name.
            names = name.split(",") if role in ROLES_OF_SEVERAL_COLUMNS else [name]
            chosen.setdefault(role, []).extend(names)
        return chosen

    @property
    def is_graded(self) -> bool:
        """Whether the predictions come with the user's own grades, so that no answers are matched."""
        return any(self.chosen_columns.get("score", ()))

    @property
    def has_wrong_choices(self) -> bool:
        """Whether the files list only the wrong choices, so that a choice can be named only by its text."""
        return any(self.chosen_columns.get("wrong_choices", ()))

    @cached_property
    def headers(self) -> dict[int, list[str]]:
        """The column names that `header` gives, by the number of columns."""
        headers: dict[int, list[str]] = {}
        for header in _as_texts(self.header):
            names = [name.strip() for name in header.split(",")]
            if len(names) < 2 or len(names) in headers:
                raise InputError(
                    f"--header takes names such as image,question,answer, once for each number of columns; "
                    f"got {header!r}"
                )
            for index, name in enumerate(names):
                if name in _UNNAMED_COLUMN:
                    names[index] = f"column {index + 1}"
            headers[len(names)] = names
        return headers


def _as_texts(value: str | Sequence[str]) -> list[str]:
    """Return one text, or a sequence of them, as a list."""
    return [value] if isinstance(value, str) else list(value)
