"""Converts a block of records to the columns of their questions, whatever the format that they came from.

Each rule for cells (see `cells.py`) is applied once to each distinct value of a column. A record that breaks a rule is
a bad row, and its cause is the first rule that it breaks.
"""

import json
from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fastvqa.data.answers import fold
from fastvqa.data.columns import Column, ListColumn, Mask
from fastvqa.data.question import MAX_ANSWERS, MAX_QUESTION_LENGTH
from fastvqa.ingest.answer_sets import EMPTY_SET
from fastvqa.ingest.blocks import Block, Cells, ListCells
from fastvqa.ingest.cells import answer_items, answer_text, as_id, as_list, as_text, is_from_annotator
from fastvqa.ingest.choices import as_choices
from fastvqa.ingest.image_cells import read_image_cells
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import BadRowError, format_value
from fastvqa.ingest.roles import Columns, column_name

T = TypeVar("T", bound=Hashable)

_NO_GROUP = ("null", "none", "nan", "n/a", "na", "-", "unknown")
_PLURAL_ANSWER_COLUMNS = ("answers", "direct_answers", "all_answers", "valid_answers")


class BlockConverter:
    """Converts one block. Each role is read from the same column in every record.

    Args:
        block: The records.
        columns: Their columns by role.
        typed: Whether their format has numbers and lists of its own.
        options: The user's options, of which the answer separator and the kind of references matter here.
        max_question_length: In characters.

    Attributes:
        causes: Why each bad row so far cannot be used, by its index. Its converted values mean nothing.
    """

    def __init__(
        self, block: Block, columns: Columns, typed: bool, options: ReadOptions, max_question_length: int
    ) -> None:
        self._block = block
        self._columns = columns
        self._typed = typed
        self._separator = options.answer_separator
        self._are_sets = options.references == "set"
        self._max_question_length = max_question_length
        self.causes: dict[int, str] = {}

    def fields(self, embedded_folder: Path | None) -> dict[str, Any]:
        """Return the columns of `QuestionRows` up to `from_annotators`, and save embedded images to the folder."""
        answers, from_annotators = self._answers()
        self._check_second_answer_column(answers)
        images = self._images(embedded_folder)
        return {
            "answers": answers,
            "from_annotators": from_annotators,
            "image": images.map(itemgetter(0)),
            "named_image": images.map(itemgetter(1)),
            "consensus": self._convert(self._cells("consensus"), _as_consensus, None),
            "id": self._convert(self._cells("id"), as_id if self._typed else partial(as_id, typed=False), ""),
            "text": self._convert(self._cells("question"), self._as_question, ""),
            "type": self._convert(self._cells("question_type"), _as_type, ""),
            "answer_type": self._convert(self._cells("answer_type"), _as_type, ""),
            "group": self._convert(self._cells("group"), _as_group, ""),
            "choices": self._choices(answers),
        }

    def split_labels(self) -> dict[str, Column[str | None]]:
        """Return the text in each column that might give the split, with None where a record has no text or number."""
        names = self._columns.get("split", ())
        return {name: self._convert(self._block.cells(name), _as_split_label, None) for name in names}

    def bad_rows(self) -> dict[int, str]:
        """Return what follows each bad row's place in a message: its id if it has a readable one, and the cause."""
        if not self.causes:
            return {}
        identifiers = self._cells("id")
        return {row: f"{_id_in_brackets(identifiers.at(row))}: {cause}" for row, cause in self.causes.items()}

    def _cells(self, role: str) -> Cells:
        if role not in self._columns:
            return Cells.repeat(None, len(self._block))
        return self._block.cells(self._columns[role][0])

    def _apply(
        self, cells: Cells, rule: Callable[[Any], Any], default: Any, lists: ListCells | None = None
    ) -> list[Any]:
        """Return the result of `rule` for each of `cells.values`, or `default` where it refuses one.

        Args:
            cells: A column, or the items of `lists`.
            rule: Converts a cell, or raises `BadRowError`. The rows with such a cell are noted as bad.
            default: What stands for a refused cell.
            lists: The column whose items are converted, if they are items.
        """
        results: list[Any] = []
        causes = {}
        remaining = iter(cells.values)
        while len(results) < len(cells.values):
            try:
                for value in remaining:
                    results.append(rule(value))
            except BadRowError as error:
                causes[len(results)] = str(error)
                results.append(default)
        if causes:
            refused = np.flatnonzero(np.isin(cells.codes, list(causes)))
            rows = refused if lists is None else np.cumsum(lists.lengths).searchsorted(refused, "right")
            for row, code in zip(rows.tolist(), cells.codes[refused].tolist(), strict=True):
                self.causes.setdefault(row, causes[code])
        return results

    def _convert(self, cells: Cells, rule: Callable[[Any], T], default: T, lists: ListCells | None = None) -> Column[T]:
        """Return the column of `rule(cell)`. The arguments are those of `_apply`."""
        return Column.of(self._apply(cells, rule, default, lists)).take(cells.codes)

    def _as_question(self, value: Any) -> str:
        return as_text(value, "the question", self._max_question_length)

    def _answers(self) -> tuple[ListColumn[str], Mask]:
        """Return each row's reference answers, and whether they came as annotators' records, as in VQA."""
        lists = self._answer_items()
        texts: ListColumn[Any] = ListColumn(self._convert(lists.items, answer_text, "", lists), lists.lengths)
        annotators = texts.count_where(lists.items.test(is_from_annotator))
        from_annotators = (annotators == lists.lengths) & (annotators > 0)
        if all(texts.items.values):
            return texts, from_annotators
        # An annotator's empty answer is kept, since VQA's accuracy counts it.
        is_answer = texts.items.is_truthy() | from_annotators.repeat(lists.lengths)
        return texts.filter(is_answer & ~texts.items.is_in([None])), from_annotators

    def _answer_items(self) -> ListCells:
        """Return the items that each row's cell of answers lists."""
        name = self._columns.get("answer", [None])[0]
        more_names = self._columns.get("more_answers", [])
        if name is not None and not (self._separator or self._are_sets or more_names):
            stored = self._block.answer_lists(name)
            if stored is not None and stored.lengths.max(initial=0) <= MAX_ANSWERS:  # no cell to divide or to refuse
                return stored
        is_plural = column_name(name or "") in _PLURAL_ANSWER_COLUMNS

        def items_of(cell: Any) -> list[Any]:
            items = answer_items(cell, self._separator, is_plural, self._typed)
            return [EMPTY_SET] if self._are_sets and not items else items

        cells = self._cells("answer")
        if more_names:
            cells = Cells.side_by_side([cells, *map(self._block.cells, more_names)])
            lists = self._apply(cells, lambda row: [item for cell in row for item in items_of(cell)], [])
        else:
            lists = self._apply(cells, items_of, [])
        items = Cells.of(list(chain.from_iterable(lists)))
        lengths = np.fromiter(map(len, lists), np.int32, len(lists))
        by_row = ListColumn(Column(items.values, items.codes), lengths).take(cells.codes)
        return ListCells(items._replace(codes=by_row.items.codes), by_row.lengths)

    def _check_second_answer_column(self, answers: ListColumn[str]) -> None:
        """Where some records have `answers` and others `answer`, refuse the latter, which would pass for unanswered."""
        names = self._columns.get("answer", [])
        second = next((name for name in names[1:] if column_name(name) == "answer"), None)
        unanswered = np.flatnonzero(answers.lengths == 0).tolist()
        if second is None or not unanswered:
            return
        cells = self._block.cells(second)
        for row in unanswered:
            if row not in self.causes and cells.at(row):
                self.causes[row] = f"it has {second}, and the answers are in {names[0]}; use one column for them"

    def _images(self, embedded_folder: Path | None) -> Column[tuple[str, str]]:
        """Return each row's `image` and `named_image`."""
        others = [self._block.cells(name) for name in self._columns.get("image", [])[1:]]
        first = self._cells("image").cleared(list(self.causes))  # so that a bad row's image is not saved
        rule = partial(read_image_cells, embedded_folder=embedded_folder)
        return self._convert(Cells.side_by_side([first, *others]), rule, ("", ""))

    def _choices(self, answers: ListColumn[str]) -> Column[tuple[str, ...]]:
        if "wrong_choices" in self._columns:
            return self._with_right_choices(self._listed_choices("wrong_choices"), answers)
        if "choices" in self._columns:
            return self._listed_choices("choices")
        return Column.repeat((), len(self._block))

    def _listed_choices(self, role: str) -> Column[tuple[str, ...]]:
        cells = Cells.side_by_side([self._block.cells(name) for name in self._columns[role]])
        return self._convert(cells, lambda row: as_choices(list(row), self._separator), ())

    def _with_right_choices(self, wrong: Column[tuple[str, ...]], answers: ListColumn[str]) -> Column[tuple[str, ...]]:
        """Return the wrong choices together with the answers, sorted, so that a choice's place tells nothing."""
        for row in np.flatnonzero(wrong.is_truthy() & (answers.lengths == 0)).tolist():
            self.causes.setdefault(row, "it has wrong choices and no answer, so its right choice is not known")
        choices = Column.pairs(wrong, Column.of(answers)).map(lambda pair: tuple(sorted({*pair[0], *pair[1]})))
        return choices.where(wrong.is_truthy(), wrong)


def _id_in_brackets(identifier: Any) -> str:
    if not isinstance(identifier, str | int) or identifier == "":
        return ""
    short_id = format_value(identifier).strip("'")
    return f" (id {short_id})"


def _as_consensus(value: Any) -> str | None:
    return as_text(value, "multiple_choice_answer") or None


def _as_split_label(value: Any) -> str | None:
    return as_text(value, "the split") if isinstance(value, str | int | float) else None


def _as_group(value: Any) -> str:
    """Return the name of a patient, study or video, or the empty text. A list or an object counts as one name."""
    if isinstance(value, dict | list | tuple):
        if not value:
            return ""
        value = json.dumps(value, sort_keys=True, default=str)
    group = fold(as_text(value, "the group (--column group= ignores it)", MAX_QUESTION_LENGTH))
    return "" if group in _NO_GROUP else group


def _as_type(value: Any) -> str:
    """Return the name of a question type or an answer type. A list of types, as in InfographicVQA, is one type."""
    items = as_list(value, parse_text=True)
    if items is None:
        items = [value]
    return ", ".join(sorted(fold(as_text(item, "a type")) for item in items))
