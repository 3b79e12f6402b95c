"""`QuestionRows`: questions that are still being read, by column, each with the place that it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa.data.columns import Column, Integers, ListColumn, Mask
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions


@dataclass(frozen=True, eq=False)
class QuestionRows:
    """A table with a row for each usable record. The fields up to `choices` are those of `Question`."""

    id: Column[int | str]  # empty where the file gives none
    image: Column[str]
    named_image: Column[str]
    text: Column[str]
    answers: ListColumn[str]
    consensus: Column[str | None]
    type: Column[str]
    answer_type: Column[str]
    group: Column[str]
    choices: Column[tuple[str, ...]]

    from_annotators: Mask  # whether the answers came as annotators' records, as in VQA
    split: Column[str]  # the split that the record itself gives, if any
    origin: Column[tuple[Path, str]]  # the file, and the word before a number there, such as "line"
    number: Integers  # that number
    position: Integers  # the index among the file's records, bad ones included

    @staticmethod
    def empty() -> "QuestionRows":
        """Return a table with no rows."""
        columns: dict[str, Any] = dict.fromkeys(QuestionRows.__annotations__, Column.of([]))
        integers = np.zeros(0, np.int64)
        columns.update(number=integers, position=integers, from_annotators=np.zeros(0, bool), answers=ListColumn.of([]))
        return QuestionRows(**columns)

    @staticmethod
    def concatenate(tables: Sequence["QuestionRows"]) -> "QuestionRows":
        """Return the rows of several tables, one after another."""
        tables = [table for table in tables if table]
        if len(tables) < 2:
            return tables[0] if tables else QuestionRows.empty()
        columns: dict[str, Any] = {}
        for name, first in vars(tables[0]).items():
            concatenate = np.concatenate if isinstance(first, np.ndarray) else first.concatenate
            columns[name] = concatenate([getattr(table, name) for table in tables])
        return QuestionRows(**columns)

    def __len__(self) -> int:
        return len(self.id)

    def take(self, rows: Integers | Mask) -> "QuestionRows":
        """Return the rows with these indices, or those where a mask is true."""
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        if np.array_equal(indices, np.arange(len(self))):
            return self
        return QuestionRows(**{name: column.take(indices) for name, column in vars(self).items()})

    def replace(self, **columns: Any) -> "QuestionRows":
        """Return the rows with other values in some columns."""
        return replace(self, **columns)

    @property
    def has_id(self) -> Mask:
        """Whether each row has an id."""
        return is_filled(self.id)

    @property
    def has_text(self) -> Mask:
        """Whether each row has the text of a question."""
        return is_filled(self.text)

    @property
    def has_answers(self) -> Mask:
        """Whether each row has an answer."""
        return self.answers.lengths > 0

    def path(self, row: int) -> Path:
        """Return the file that a row came from."""
        return self.origin[row][0]

    def place(self, row: int) -> str:
        """Return a row's place in its file, such as "line 7"."""
        return f"{self.origin[row][1]} {self.number[row]}"

    def where(self, row: int) -> str:
        """Return a row's file, place and id, for the start of a message."""
        if self.id[row] == "":
            return f"{self.path(row)}, {self.place(row)}"
        return f"{self.path(row)}, {self.place(row)} (id {self.id[row]})"

    def without(self, is_bad: Mask, cause: Callable[[int], str]) -> "GoodAndBadRows":
        """Return the other rows, and for each bad one a line that tells where it is, and its `cause`."""
        return self.take(~is_bad), [f"{self.where(row)}: {cause(row)}" for row in np.flatnonzero(is_bad).tolist()]

    def questions(self, **rule: Column[bool]) -> Questions:
        """Return the finished questions, with the fields that `rule` gives."""
        columns = {name: column for name, column in vars(self).items() if name in Question._fields}
        columns["choices"] = ListColumn.split(self.choices, tuple)
        return Questions.from_columns(columns | rule)


GoodAndBadRows = tuple[QuestionRows, list[str]]  # the usable rows, and a line with the place and cause of each other


def is_filled(column: Column[Any]) -> Mask:
    """Return, for each row, whether its value is other than the empty text."""
    if "" not in column.values:
        return np.ones(len(column), bool)
    return np.asarray(column.codes != column.values.index(""))
