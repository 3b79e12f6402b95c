"""The file in which prepared data keeps the questions of one split: their columns, as safetensors.

A column NAME is stored as the tensors `NAME.values`, the UTF-8 bytes of a JSON list of its distinct values, and
`NAME.codes`. A column of lists also has `NAME.lengths`, and a plain array is the one tensor `NAME`. Integers take the
narrowest type that holds them.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from fastvqa.data.columns import Column, Integers, ListColumn
from fastvqa.data.questions import Questions
from fastvqa.utils.files import atomic_file, reading


def write_questions(path: Path, questions: Questions) -> None:
    """Write every field of the questions, and each derived column that is known. Equal questions give equal bytes."""
    arrays = {}
    for name, column in questions.known_columns().items():
        if isinstance(column, np.ndarray):
            arrays[name] = np.ascontiguousarray(column)
        elif isinstance(column, ListColumn):
            arrays[f"{name}.lengths"] = _narrowed(column.lengths)
            arrays |= _column_arrays(name, column.items)
        else:
            arrays |= _column_arrays(name, column)
    with atomic_file(path) as draft:
        save_file(arrays, draft)


def _column_arrays(name: str, column: Column[Any]) -> dict[str, NDArray[Any]]:
    compact = column.compact()
    values = json.dumps(compact.values, ensure_ascii=False, separators=(",", ":")).encode()
    return {f"{name}.values": np.frombuffer(values, np.uint8), f"{name}.codes": _narrowed(compact.codes)}


def _narrowed(integers: Integers) -> Integers:
    narrowest = np.min_scalar_type(integers.max(initial=0))
    return integers.astype(narrowest if narrowest.itemsize < 4 else np.int32)


def read_questions(path: Path, length: int) -> Questions:
    """Read a file of `length` questions. Its arrays are read now, and each becomes a column when it is first used."""
    with reading(path):
        arrays = load_file(path)

    def load(name: str) -> Any:
        if f"{name}.codes" not in arrays:
            return arrays.get(name)
        values = json.loads(arrays[f"{name}.values"].tobytes())
        column = Column(values, arrays[f"{name}.codes"].astype(np.int32, copy=False), is_compact=True)
        if f"{name}.lengths" in arrays:
            return ListColumn(column, arrays[f"{name}.lengths"].astype(np.int32))
        return column

    return Questions(length, load)
