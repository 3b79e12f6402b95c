"""`Questions`: many questions as a table of columns, which is how everything after reading holds them.

Each field of `Question` is a column. Taking rows, replacing a field and concatenating are lazy: a column of the result
is made when it is first used, so code pays only for the fields that it reads.

Some columns are derived from the fields, such as each text's words. They are computed once, or are read from prepared
data, and they pass to every table that is made from this one without changing the fields on which they depend.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, Generic, TypeVar, overload

import numpy as np

from fastvqa.data.columns import Column, Integers, ListColumn, Mask
from fastvqa.data.question import Question, words_of

C = TypeVar("C")

LIST_FIELDS = ("answers", "choices")
# The name of each derived column, and the fields on which it depends. Prepared data stores them under these names.
DERIVED = {
    "words": {"text"},
    "group_names": {"cluster", "image", "id"},
    "official_answers": {"answers"},  # these four are those of `fastvqa.data.answers.answer_tally`
    "official_counts": {"answers"},
    "plain_answers": {"answers"},
    "plain_counts": {"answers"},
    "image_hashes": {"image"},  # these two are those of `fastvqa.data.overlap.QuestionHashes`
    "question_hashes": {"image", "text"},
}


class _Field(Generic[C]):
    """An attribute of `Questions` that gives the column of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, questions: "Questions", owner: type) -> C:
        column: C = questions.find(self.name)
        return column


class Questions(Sequence[Question]):
    """A sequence of questions that is never changed. `Question` describes the fields.

    An integer index gives one `Question`. A slice, an array of rows or a mask gives `Questions`. Iterating makes a
    Python object for every row, so work on whole splits uses the columns instead.

    Args:
        length: The number of questions.
        load: Returns the column of a field. For the name of a derived column, it may return None.
    """

    id = _Field[Column[int | str]]()
    image = _Field[Column[str]]()
    text = _Field[Column[str]]()
    answers = _Field[ListColumn[str]]()
    type = _Field[Column[str]]()
    answer_type = _Field[Column[str]]()
    consensus = _Field[Column[str | None]]()
    official = _Field[Column[bool]]()
    named_image = _Field[Column[str]]()
    alternatives = _Field[Column[bool]]()
    cluster = _Field[Column[str]]()
    group = _Field[Column[str]]()
    choices = _Field[ListColumn[str]]()
    textvqa = _Field[Column[bool]]()

    def __init__(self, length: int, load: Callable[[str], Any]) -> None:
        self._length = length
        self._load = load
        self._columns: dict[str, Any] = {}

    @staticmethod
    def of(rows: Iterable[Question]) -> "Questions":
        """Return the table of some questions."""
        if isinstance(rows, Questions):
            return rows
        questions = list(rows)

        def load(name: str) -> Any:
            if name in DERIVED:
                return None
            field = Question._fields.index(name)
            return _column_type(name).of([question[field] for question in questions])

        return Questions(len(questions), load)

    @staticmethod
    def from_columns(columns: Mapping[str, Any]) -> "Questions":
        """Return the table with these columns, by name. A field that has a default in `Question` may be left out."""
        length = len(columns["id"])

        def load(name: str) -> Any:
            if name in columns or name in DERIVED:
                return columns.get(name)
            if name in LIST_FIELDS:
                return ListColumn(Column.of([]), np.zeros(length, np.int32))
            return Column.repeat(Question._field_defaults[name], length)

        return Questions(length, load)

    @staticmethod
    def concatenate(tables: Sequence["Questions"]) -> "Questions":
        """Return the questions of several tables, one after another."""

        def load(name: str) -> Any:
            columns = [table.find(name) for table in tables]
            if any(column is None for column in columns):
                return None
            if isinstance(columns[0], np.ndarray):
                return np.concatenate(columns)
            return columns[0].concatenate(columns)

        return Questions(sum(map(len, tables)), load)

    def find(self, name: str) -> Any:
        """Return the column of a field, or a derived column if it is already known, and otherwise None."""
        if name not in self._columns:
            column = self._load(name)
            if column is None:
                return None
            self._columns[name] = column
        return self._columns[name]

    def derived(self, name: str, compute: Callable[[], C]) -> C:
        """Return one of the `DERIVED` columns, which is computed only if it is not yet known."""
        if self.find(name) is None:
            self._columns[name] = compute()
        column: C = self._columns[name]
        return column

    @property
    def words(self) -> ListColumn[str]:
        """The `words_of` each question's text."""
        return self.derived("words", lambda: ListColumn.split(self.text, words_of))

    @property
    def group_names(self) -> Column[str]:
        """The name of each question's group: the related questions that a split keeps together.

        That is the name given to it when groups were merged, or else its image's. A question with neither is a group
        alone.
        """
        return self.derived("group_names", self._name_groups)

    def _name_groups(self) -> Column[str]:
        names = self.cluster.where(self.cluster.is_truthy(), self.image)
        has_name = names.is_truthy()
        if has_name.all():
            return names
        return names.where(has_name, self.id.map(lambda identifier: f"question {identifier}"))

    @property
    def is_labelled(self) -> bool:
        """Whether the questions have reference answers. In a split, either all of them have or none has."""
        return bool(self.answers.lengths.any())

    @property
    def any_official(self) -> bool:
        """Whether any question's answers are compared after the VQA challenge's normalisation."""
        return any(self.official.distinct())

    def count_longer_than(self, max_words: int) -> int:
        """Return how many of the questions have more than `max_words` words."""
        return int((self.words.lengths > max_words).sum())

    def one_for_each_text(self) -> "Questions":
        """Return the first question with each distinct text. `text.compact().codes` gives each row's place there."""
        if len(self.text.distinct()) == len(self):
            return self
        return self[self.text.first_rows]

    def replace(self, **columns: Any) -> "Questions":
        """Return the questions with other columns for some fields, or with known values of some derived columns."""

        def load(name: str) -> Any:
            if name in columns:
                return columns[name]
            is_outdated = name in DERIVED and not DERIVED[name].isdisjoint(columns)
            return None if is_outdated else self.find(name)

        return Questions(len(self), load)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Question: ...
    @overload
    def __getitem__(self, index: slice | Integers | Mask) -> "Questions": ...
    def __getitem__(self, index: Any) -> "Question | Questions":
        if isinstance(index, slice):
            return self._take(np.arange(*index.indices(len(self))))
        if isinstance(index, np.ndarray):
            return self._take(np.flatnonzero(index) if index.dtype == bool else index)
        return Question(*(self.find(name)[index] for name in Question._fields))

    def _take(self, rows: Integers) -> "Questions":
        def load(name: str) -> Any:
            column = self.find(name)
            if column is None:
                return None
            return column[rows] if isinstance(column, np.ndarray) else column.take(rows)

        return Questions(len(rows), load)

    def __iter__(self) -> Iterator[Question]:
        return starmap(Question, zip(*map(self.find, Question._fields), strict=True))

    def __add__(self, other: Iterable[Question]) -> "Questions":
        return Questions.concatenate([self, Questions.of(other)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Questions({list(self[:3])!r}, {len(self):,} in all)"

    def known_columns(self) -> dict[str, Any]:
        """Return the column of every field, and every derived column that is known, by name."""
        columns = {name: self.find(name) for name in (*Question._fields, *DERIVED)}
        return {name: column for name, column in columns.items() if column is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        return Questions.from_columns, (self.known_columns(),)


def _column_type(field: str) -> Any:
    return ListColumn if field in LIST_FIELDS else Column
