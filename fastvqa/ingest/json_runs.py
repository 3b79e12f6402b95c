"""Parses the long lists of records in a large JSON or JSON Lines file with pyarrow, a piece of text at a time.

pyarrow makes no Python object for a value, and so is several times faster than `json`. But it cannot keep a fraction
as it was written, tell a null from a missing field, or name a bad record. So it is given a piece only if the piece's
first record has nothing but texts, integers, booleans, and lists of those or of annotators' answers. Its result is
kept only if all the records have the same fields and types, and no key twice. Any other piece is left to `json`.

A piece ends where the text looks like the start of another record. That guess needs no check of its own, since a piece
that ends anywhere else is not valid JSON.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from fastvqa.ingest.cells import is_annotator_record

MIN_LENGTH = 1 << 22  # characters; a shorter file is parsed by `json` in less time than it takes to import pyarrow
PIECE_LENGTH = 1 << 19
_MAX_WRAPPER_KEYS = 100  # an object with more keys holds records under their ids, which `json` alone reads faster
_SPACE = re.compile(r"[ \t\n\r]*")
_RECORD_START = re.compile(r'\{[ \t\n\r]*"[^"]*"')  # up to the end of its first key
_KEY_END = re.compile(r"[ \t\n\r]*:[ \t\n\r]*")
_ITEM_END = re.compile(r"[ \t\n\r]*(?:,[ \t\n\r]*|(?P<bracket>[]}]))")
_SCALAR_TYPES = {str: "string", int: "int64", bool: "bool"}


class RecordRun(dict[str, Any]):
    """Stands in a list for several records with the same fields and types. As a dict, it is the first of them.

    Attributes:
        pieces: The records, as `pyarrow.Table` objects of one schema.
    """

    def __init__(self, first_record: dict[str, Any], piece: Any) -> None:
        super().__init__(first_record)
        self.pieces = [piece]


class RunParser:
    """Parses one file's text. Runs are found at the top level, and in the lists of the file's first value.

    Args:
        text: The file's content.
        decoder: Parses whatever pyarrow does not.
        is_record: Tells whether an object is one question or its answers, by its keys and the types of its values.

    Attributes:
        run_count: How many `RecordRun` objects have been made.
    """

    def __init__(self, text: str, decoder: json.JSONDecoder, is_record: Callable[[Any], bool]) -> None:
        self._text = text
        self._decoder = decoder
        self._is_record = is_record
        self._position = 0
        self._next_attempt = 0  # values are parsed one at a time up to this position
        self.run_count = 0

    def values(self) -> list[Any]:
        """Return the file's top-level values.

        Raises:
            ValueError: If the text is not valid JSON, or is better left to `json`. The message is not for the user.
        """
        values: list[Any] = []
        self._skip(_SPACE)
        if self._text.startswith("{", self._position):
            values.append(self._object())
        elif self._text.startswith("[", self._position):
            values.append(self._list())
        while self._skip(_SPACE).end() < len(self._text):
            self._add_next(values, in_list=False)
        return values

    def _skip(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self._text, self._position)
        if not match:
            raise ValueError(f"expected {pattern.pattern}")
        self._position = match.end()
        return match

    def _decode(self) -> Any:
        value, self._position = self._decoder.raw_decode(self._text, self._position)
        return value

    def _is_closed(self, bracket: str) -> bool:
        """Move past the comma or the closing `bracket` after an item, and return whether it was the bracket."""
        found = self._skip(_ITEM_END)["bracket"]
        if found not in (None, bracket):
            raise ValueError(f"expected {bracket}")
        return found is not None

    def _is_empty(self, bracket: str) -> bool:
        """Move past an opening bracket, and return whether the closing `bracket` follows. If so, pass that too."""
        self._position += 1
        self._skip(_SPACE)
        return self._text.startswith(bracket, self._position) and self._is_closed(bracket)

    def _object(self) -> Any:
        pairs: list[tuple[str, Any]] = []
        is_closed = self._is_empty("}")
        while not is_closed:
            key = self._decode()
            if type(key) is not str or len(pairs) > _MAX_WRAPPER_KEYS:
                raise ValueError("expected a key of a wrapper")
            self._skip(_KEY_END)
            is_list = self._text.startswith("[", self._position)
            pairs.append((key, self._list() if is_list else self._decode()))
            is_closed = self._is_closed("}")
        return self._decoder.object_pairs_hook(pairs)

    def _list(self) -> list[Any]:
        items: list[Any] = []
        is_closed = self._is_empty("]")
        while not is_closed:
            self._add_next(items, in_list=True)
            is_closed = self._is_closed("]")
        return items

    def _add_next(self, values: list[Any], in_list: bool) -> None:
        """Add the next value to `values`, or else the whole piece that begins with it."""
        start = self._position
        value = self._decode()
        if start < self._next_attempt or not self._add_piece(values, value, start, in_list):
            values.append(value)

    def _add_piece(self, values: list[Any], first: Any, start: int, in_list: bool) -> bool:
        """Add the piece whose `first` value lies between `start` and the position, and return whether there is one."""
        text = self._text
        self._next_attempt = start + PIECE_LENGTH
        opening = _RECORD_START.match(text, start)
        next_start = text.rfind(opening[0], self._position, start + PIECE_LENGTH) if opening else -1
        if next_start < 0:
            return False
        end = text.rfind("}", start, next_start) + 1
        piece = text[start:end]

        table = None
        if type(first) is dict and self._is_record(first):
            table = _parse_like(json.loads(text[start : self._position]), piece, in_list)
        if table is not None:
            self._add_table(values, first, table.select(list(first)))  # without the fields that the decoder drops
        elif in_list:
            try:
                values += self._decoder.decode(f"[{piece}]")  # in one call, so that the records share their keys
            except ValueError:
                return False
        else:
            return False
        self._position = self._next_attempt = end
        return True

    def _add_table(self, values: list[Any], first: dict[str, Any], table: Any) -> None:
        """Add records to the run at the end of `values` if they are like its own, or else begin a run."""
        if values and isinstance(values[-1], RecordRun) and values[-1].pieces[0].schema == table.schema:
            values[-1].pieces.append(table)
        else:
            values.append(RecordRun(first, table))
            self.run_count += 1


def _parse_like(first_record: dict[str, Any], piece: str, in_list: bool) -> Any:
    """Return the table of the records in `piece`, or None unless all have the fields and types of `first_record`."""
    import pyarrow as pa
    import pyarrow.json

    try:
        record_type = pa.struct({name: _field_type(value) for name, value in first_record.items()})
        schema = pa.schema(record_type)
        if in_list:
            piece = f'{{"records":[{piece}]}}'
            schema = pa.schema({"records": pa.list_(record_type)})
        content = piece.encode()
        table = pyarrow.json.read_json(
            pa.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(schema, newlines_in_values=True, unexpected_field_behavior="error"),
        )
    except (KeyError, UnicodeError, pa.ArrowException):
        return None
    if in_list:
        if table.num_rows != 1:
            return None
        table = pa.Table.from_struct_array(table["records"].chunk(0).flatten())
    if any(_has_nulls(chunk) for column in table.columns for chunk in column.chunks):
        return None
    return table


def _field_type(value: Any) -> Any:
    """Return the pyarrow type of a record's field. Raise `KeyError` if it is not one that is read through pyarrow."""
    import pyarrow as pa

    if not isinstance(value, list):
        return pa.type_for_alias(_SCALAR_TYPES[type(value)])
    item = value[0] if value else ""
    if isinstance(item, dict) and is_annotator_record(item):
        return pa.list_(pa.struct({name: _SCALAR_TYPES[type(field)] for name, field in item.items()}))
    return pa.list_(pa.type_for_alias(_SCALAR_TYPES[type(item)]))


def _has_nulls(array: Any) -> bool:
    """Return whether a value was null or missing, at any depth."""
    if array.null_count:
        return True
    if not array.type.num_fields:
        return False
    inner = array.flatten()  # a list's items, or an array for each field of a record
    return any(map(_has_nulls, inner if isinstance(inner, list) else [inner]))
