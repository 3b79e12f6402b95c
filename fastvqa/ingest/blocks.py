"""Holds a run of a file's records by column, with the cells as the file gave them.

Every format is read into such blocks, and `question_columns` converts them. Most cells repeat, so a column keeps each
value once where it can, and a rule for cells is then applied once to each value.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastvqa.data.columns import Column, Integers, Mask


class Cells(NamedTuple):
    """One column of a block. Unlike those of a `Column`, its values may be lists or dicts, and may repeat."""

    values: Sequence[Any]
    codes: Integers  # [N], the index in `values` of each row's cell

    @staticmethod
    def of(cells: Sequence[Any]) -> "Cells":
        """Return a column with a row for each cell."""
        # Python takes 1, 1.0 and True for equal, and so too a text and a subclass of it. The rules for cells do not.
        kinds = set(map(type, cells)) - {int, type(None)}
        if len(kinds) > 1 or not all(issubclass(kind, str) for kind in kinds):
            return Cells(cells, np.arange(len(cells)))
        column = Column.of(cells)
        return Cells(column.values, column.codes)

    @staticmethod
    def repeat(value: Any, length: int) -> "Cells":
        """Return a column with the same cell in every row."""
        return Cells([value], np.zeros(length, np.int32))

    @staticmethod
    def side_by_side(columns: Sequence["Cells"]) -> "Cells":
        """Return the column whose cell in each row is the tuple of that row's cells in `columns`."""
        combinations = np.zeros(len(columns[0].codes), np.int64)
        for column in columns:
            pairs = combinations * len(column.values) + column.codes
            _, examples, combinations = np.unique(pairs, return_index=True, return_inverse=True)
        parts = [map(column.values.__getitem__, column.codes[examples].tolist()) for column in columns]
        return Cells(list(zip(*parts, strict=True)), combinations)

    def at(self, row: int) -> Any:
        """Return the cell of one row."""
        return self.values[self.codes[row]]

    def test(self, predicate: Callable[[Any], bool]) -> Mask:
        """Return, for each row, whether `predicate` holds for its cell."""
        return np.fromiter(map(predicate, self.values), bool, len(self.values))[self.codes]

    def cleared(self, rows: Sequence[int]) -> "Cells":
        """Return the column with None in some rows."""
        codes = self.codes.copy()
        codes[rows] = len(self.values)
        return Cells([*self.values, None], codes)


class ListCells(NamedTuple):
    """A column whose cells are all lists."""

    items: Cells  # those of all the lists, one list after another
    lengths: Integers  # [N]


class Block(ABC):
    """Records that follow each other in a file."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def cells(self, name: str) -> Cells:
        """Return a column, with None where a record lacks that field."""

    def answer_lists(self, name: str) -> ListCells | None:
        """Return a column of answers as the items of its lists, if the file stores it in that way.

        An annotator's record may be shortened to its answer, as an `AnnotatorAnswer` or a dict with only that field.
        """
        return None


class DictBlock(Block):
    """Records that a reader gave one at a time, as dicts."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def cells(self, name: str) -> Cells:
        """Gather the field from each record."""
        return Cells.of([record.get(name) for record in self._records])
