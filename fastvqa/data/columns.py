"""Columns of a table, held as arrays, so that work on millions of rows makes no Python object for each.

A `Column` is dictionary-encoded: it keeps each distinct value once, and for each row a code, which is the index of the
row's value. A function of the values is then called once for each distinct value, and the rest is array lookups.
A `ListColumn` has a list of values in each row.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, pairwise
from typing import Any, Generic, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

T = TypeVar("T", bound=Hashable)
U = TypeVar("U", bound=Hashable)
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]


class Column(Sequence[T], Generic[T]):
    """A sequence of values, of which many usually repeat. It is never changed once it is made.

    Attributes:
        values: Distinct values. Some may be in no row, as after `take`.
        codes: [N], the index in `values` of each row's value. Two rows are equal exactly if their codes are.
    """

    def __init__(self, values: Sequence[T], codes: Integers, is_compact: bool = False) -> None:
        self.values = values
        self.codes = codes
        self._is_compact = is_compact  # whether it is known to be its own `compact`

    @staticmethod
    def of(items: Iterable[U]) -> "Column[U]":
        """Return a column with a row for each item."""
        if isinstance(items, Column):
            return items
        code_of: dict[U, int] = defaultdict(count().__next__)  # a new value gets the next code
        codes = np.fromiter(map(code_of.__getitem__, items), np.int32)
        return Column(list(code_of), codes, is_compact=True)

    @staticmethod
    def of_integers(integers: Integers) -> "Column[int]":
        """Return a column with a row for each integer of an array. Its `values` are sorted."""
        values, codes = np.unique(integers, return_inverse=True)
        return Column(values.tolist(), codes.astype(np.int32))

    @staticmethod
    def pairs(first: "Column[T]", second: "Column[U]") -> "Column[tuple[T, U]]":
        """Return the column of the pairs of two columns' values."""
        numbered = Column.of_integers(first.codes * np.int64(len(second.values)) + second.codes)
        pairs = [divmod(number, len(second.values)) for number in numbered.values]
        return Column([(first.values[one], second.values[other]) for one, other in pairs], numbered.codes)

    @staticmethod
    def repeat(value: U, length: int) -> "Column[U]":
        """Return a column with the same value in every row."""
        return Column([value], np.zeros(length, np.int32), is_compact=length > 0)

    @staticmethod
    def concatenate(columns: Sequence["Column[U]"]) -> "Column[U]":
        """Return the rows of several columns, one after another."""
        values = columns[0].values
        if all(column.values is values for column in columns):
            return Column(values, np.concatenate([column.codes for column in columns]))
        parts = [column.compact() for column in columns]
        merged = Column.of(chain.from_iterable(part.values for part in parts))
        first_codes = np.cumsum([0, *(len(part.values) for part in parts)])
        rows = [part.codes + first for part, first in zip(parts, first_codes, strict=False)]
        return merged.take(np.concatenate(rows))

    def __len__(self) -> int:
        return len(self.codes)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Column[T]": ...
    def __getitem__(self, index: int | slice) -> "T | Column[T]":
        if isinstance(index, slice):
            return Column(self.values, self.codes[index])
        return self.values[self.codes[index]]

    def __iter__(self) -> Iterator[T]:
        compact = self.compact()
        return map(compact.values.__getitem__, compact.codes.tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Column({list(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.compact().values, self.compact().codes)

    def take(self, rows: Integers | Mask) -> "Column[T]":
        """Return the rows with these indices, or those where a mask is true."""
        return Column(self.values, self.codes[rows])

    def where(self, mask: Mask, other: "Column[T]") -> "Column[T]":
        """Return this column's values where `mask` is true, and those of `other` elsewhere."""
        if mask.all():
            return self
        if not mask.any():
            return other
        rows = np.arange(len(self))
        return Column.concatenate([self, other]).take(np.where(mask, rows, rows + len(self)))

    @cached_property
    def first_rows(self) -> Integers:
        """The row in which each value first occurs, in ascending order."""
        if len(self) < len(self.values):  # then sorting the rows is less work than a table of all the values
            return np.sort(np.unique(self.codes, return_index=True)[1])
        first = np.full(len(self.values), len(self))
        np.minimum.at(first, self.codes, np.arange(len(self)))
        return np.sort(first[first < len(self)])

    def compact(self) -> "Column[T]":
        """Return the same rows, with only the values that occur, numbered in order of first appearance."""
        return self if self._is_compact else self._compacted

    @cached_property
    def _compacted(self) -> "Column[T]":
        used = self.codes[self.first_rows]
        new_code = np.empty(len(self.values), np.int32)
        new_code[used] = np.arange(len(used))
        values = list(map(self.values.__getitem__, used.tolist()))
        return Column(values, new_code[self.codes], is_compact=True)

    def distinct(self) -> Sequence[T]:
        """Return the values that occur, in order of first appearance."""
        return self.compact().values

    def counts(self) -> dict[T, int]:
        """Return the number of rows that have each value, in order of first appearance."""
        return dict(zip(self.distinct(), np.bincount(self.compact().codes).tolist(), strict=True))

    def map(self, function: Callable[[T], U]) -> "Column[U]":
        """Return the column of `function(value)`, which is called once for each distinct value."""
        results = Column.of(map(function, self.distinct()))
        return Column(results.values, results.codes[self.compact().codes], is_compact=True)

    def array(self, function: Callable[[T], Any], dtype: DTypeLike) -> NDArray[Any]:
        """Return the array of `function(value)`, which is called once for each distinct value."""
        return np.array(list(map(function, self.distinct())), dtype)[self.compact().codes]

    def codes_of(self, other: "Column[T]") -> Integers:
        """Return, for each row of `other`, the code that its value has in this column, or -1 if it has none."""
        code_of = dict(zip(self.values, range(len(self.values)), strict=True))
        return other.array(lambda value: code_of.get(value, -1), np.int32)

    def is_truthy(self) -> Mask:
        """Return, for each row, whether its value is true in Python's sense: not empty, 0, False or None."""
        return self.array(bool, bool)

    def is_in(self, values: Iterable[T]) -> Mask:
        """Return, for each row, whether its value is among `values`."""
        wanted = set(values)
        return self.array(wanted.__contains__, bool)


class ListColumn(Sequence[tuple[T, ...]], Generic[T]):
    """A sequence of lists, such as each question's answers. It is never changed once it is made.

    Attributes:
        items: The items of all the lists, one list after another.
        lengths: [N], the number of items in each row.
    """

    def __init__(self, items: Column[T], lengths: Integers) -> None:
        self.items = items
        self.lengths = lengths

    @staticmethod
    def of(lists: Iterable[Sequence[U]]) -> "ListColumn[U]":
        """Return a column with a row for each list."""
        if isinstance(lists, ListColumn):
            return lists
        lengths = []

        def measured(row: Sequence[U]) -> Sequence[U]:
            lengths.append(len(row))
            return row

        # The lists are seen one at a time. Held together, the words of a million questions take 400 MB.
        items = Column.of(chain.from_iterable(map(measured, lists)))
        return ListColumn(items, np.array(lengths, np.int32))

    @staticmethod
    def split(column: Column[U], parts_of: Callable[[U], Sequence[T]]) -> "ListColumn[T]":
        """Return the parts of each row's value, such as a text's words. `parts_of` sees each distinct value once."""
        parts = ListColumn.of(map(parts_of, column.distinct()))
        if len(parts) == len(column):  # no value repeats
            return parts
        return parts.take(column.compact().codes)

    @staticmethod
    def concatenate(columns: Sequence["ListColumn[U]"]) -> "ListColumn[U]":
        """Return the rows of several columns, one after another."""
        items = Column.concatenate([column.items for column in columns])
        return ListColumn(items, np.concatenate([column.lengths for column in columns]))

    @cached_property
    def offsets(self) -> Integers:
        """[N + 1]: row i has the items from `offsets[i]` up to `offsets[i + 1]`."""
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.lengths, out=offsets[1:])
        return offsets

    def item_rows(self) -> Integers:
        """Return, for each item, the row that it is in."""
        return np.arange(len(self), dtype=np.int32).repeat(self.lengths)

    def item_positions(self) -> Integers:
        """Return, for each item, its place within its row, from 0."""
        return np.arange(len(self.items)) - self.offsets[:-1].repeat(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> tuple[T, ...]: ...
    @overload
    def __getitem__(self, index: slice) -> "ListColumn[T]": ...
    def __getitem__(self, index: int | slice) -> "tuple[T, ...] | ListColumn[T]":
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(len(self))))
        row = range(len(self))[index]
        codes = self.items.codes[self.offsets[row] : self.offsets[row + 1]]
        return tuple(map(self.items.values.__getitem__, codes.tolist()))

    def __iter__(self) -> Iterator[tuple[T, ...]]:
        items = tuple(self.items)
        return (items[start:end] for start, end in pairwise(self.offsets.tolist()))

    def take(self, rows: Integers | Mask) -> "ListColumn[T]":
        """Return the rows with these indices, or those where a mask is true."""
        lengths = self.lengths[rows]
        new_starts = np.cumsum(lengths) - lengths
        shifts = self.offsets[:-1][rows] - new_starts
        item_indices = shifts.repeat(lengths)
        item_indices += np.arange(len(item_indices))
        return ListColumn(self.items.take(item_indices), lengths)

    def map(self, function: Callable[[T], U]) -> "ListColumn[U]":
        """Return the lists of `function(item)`, which is called once for each distinct item."""
        return ListColumn(self.items.map(function), self.lengths)

    def filter(self, is_kept: Mask) -> "ListColumn[T]":
        """Return the lists with only some of their items. `is_kept` has an entry for each item."""
        return ListColumn(self.items.take(is_kept), self.count_where(is_kept))

    def truncate(self, max_length: int | None) -> "ListColumn[T]":
        """Return the first `max_length` items of each list, or all of them for None."""
        if max_length is None or self.lengths.max(initial=0) <= max_length:
            return self
        return self.filter(self.item_positions() < max_length)

    def count_where(self, is_counted: Mask) -> Integers:
        """Return how many items of each row are counted. `is_counted` has an entry for each item."""
        running = np.zeros(len(is_counted) + 1, np.int64)
        np.cumsum(is_counted, out=running[1:])
        return np.diff(running[self.offsets])

    def padded(self, item_values: NDArray[Any], padding: Any, min_width: int = 0) -> NDArray[Any]:
        """Lay out one number for each item as a table [N, the longest list], with `padding` after each row's end."""
        return padded_table(item_values, self.lengths, padding, min_width)

    def tally(self) -> "tuple[ListColumn[T], Integers]":
        """Count the repeats within each row, as `collections.Counter.most_common` does.

        Returns:
            Each row's distinct items, the most frequent first and ties in order of first appearance; and how often
            each of those items occurs in its row.
        """
        if self.lengths.max(initial=0) <= 1:
            return self, np.ones(len(self.items), np.int64)
        rows = self.item_rows()
        row_and_code = rows * np.int64(len(self.items.values)) + self.items.codes
        _, first_items, counts = np.unique(row_and_code, return_index=True, return_counts=True)
        order = np.lexsort((first_items, -counts, rows[first_items]))
        lengths = np.bincount(rows[first_items], minlength=len(self))
        return ListColumn(self.items.take(first_items[order]), lengths), counts[order]


def padded_table(values: NDArray[Any], lengths: Integers, padding: Any, min_width: int = 0) -> NDArray[Any]:
    """Lay out `values` in rows of these `lengths`, as a table with `padding` after each row's end."""
    width = max(min_width, int(lengths.max(initial=0)))
    table = np.full((len(lengths), width), padding, values.dtype)
    table[np.arange(width) < lengths[:, None]] = values
    return table
