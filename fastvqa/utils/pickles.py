"""Pickles of plain containers and NumPy arrays. Nothing that a pickle names is ever imported or called."""

import io
import math
import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fastvqa.utils.errors import as_input_error

_EMPTY_ITEMS = 1 << 16  # that an array with an empty axis, such as [0, 2048], may span


class _Dtype:
    """NumPy's own would take its flags from the file, and could then be made to treat bytes as pointers."""

    def __init__(self, code: str) -> None:
        if not re.fullmatch(r"[biufUSO]\d{1,6}", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}")
        self.dtype = np.dtype(object if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        _, shape, kind, fortran, content = state
        if type(kind) is not _Dtype or (kind.dtype.hasobject and len(content) != math.prod(shape)):
            raise pickle.UnpicklingError("it holds a damaged array")
        super().__setstate__((1, shape, kind.dtype, fortran, content))
        _check(self, content)


def _check(array: Any, content: Any) -> Any:
    """So that no later use of the array can fail, or make more items than the file has bytes."""
    if math.prod(max(1, length) for length in array.shape) > len(content) + _EMPTY_ITEMS:
        raise pickle.UnpicklingError("it holds a damaged array")
    if array.dtype.kind == "U":
        array.tolist()  # raises on a character that Unicode lacks
    return array


def _from_buffer(content: bytes, kind: _Dtype, shape: Any = -1, order: Any = "C") -> Any:
    if not isinstance(content, bytes | bytearray):
        raise pickle.UnpicklingError("it holds a damaged array")
    return _check(np.frombuffer(bytes(content), kind.dtype).reshape(shape, order=order), content)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": lambda: None,  # only ever an argument of _reconstruct
    "numpy.dtype": lambda code, *_: _Dtype(code),
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.multiarray.scalar": lambda kind, content: _from_buffer(content, kind).item() if content else "",
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": lambda pairs=(): dict(pairs),
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # bytes, up to protocol 2
    "__builtin__.bytes": lambda: b"",
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and loading that could run code")
        return lambda *arguments: stand_in(*arguments)  # a new function, since a pickle can set attributes on it


def load_plain(content: bytes | memoryview, where: str) -> Any:
    """The value of a pickle, or of a .npy file of objects."""
    file, is_npy = io.BytesIO(content), content[:6] == np.lib.format.MAGIC_PREFIX
    # A damaged pickle can raise nearly anything.
    with as_input_error(where, Exception, problem="is not a whole pickle of plain lists, dicts and arrays"):
        if is_npy:
            first = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            if not header(file)[2].hasobject:
                raise pickle.UnpicklingError("it is an array of numbers")
        value = _PlainUnpickler(file, encoding="utf-8").load()
        return value.tolist() if is_npy else value
