"""Reads pickles of plain containers and NumPy arrays, without running any code that they name.

A pickle lists the functions that rebuild its objects. `pickle.load` imports and calls them, whatever they are. Here,
each of the few names that NumPy's arrays need is replaced by a function of our own, and any other name is refused.
"""

import io
import math
import pickle
import re
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from fastvqa.utils.errors import as_input_error

# An array with an empty axis, such as [0, 2048], has no bytes. This limits the product of its other axes.
_MAX_ITEMS_WITHOUT_BYTES = 1 << 16
_DAMAGED_ARRAY = "it holds a damaged array"


def load_plain(content: bytes | memoryview, where: str) -> Any:
    """Return the value of a pickle, or of a .npy file of objects, which holds a pickle after its header.

    Args:
        content: The file's bytes.
        where: The file's name, for messages.

    Raises:
        InputError: The pickle is damaged, or holds anything but plain containers and arrays.
    """
    file = io.BytesIO(content)
    is_npy = content[:6] == np.lib.format.MAGIC_PREFIX
    # A damaged pickle can raise nearly anything.
    with as_input_error(where, Exception, problem="is not a whole pickle of plain lists, dicts and arrays"):
        if not is_npy:
            return _PlainUnpickler(file, encoding="utf-8").load()
        _skip_npy_header(file)
        return _PlainUnpickler(file, encoding="utf-8").load().tolist()


def _skip_npy_header(file: BinaryIO) -> None:
    """Read past a .npy file's header, and refuse an array of numbers, which is not stored as a pickle."""
    if np.lib.format.read_magic(file) == (1, 0):
        _, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        _, _, dtype = np.lib.format.read_array_header_2_0(file)
    if not dtype.hasobject:
        raise pickle.UnpicklingError("it is an array of numbers")


class _Dtype:
    """Stands in for `np.dtype`, which takes its flags from the file and so can be made to treat bytes as pointers."""

    def __init__(self, code: str) -> None:
        # Booleans, numbers, text, bytes or objects, followed by a size, as in "f4".
        if not re.fullmatch(r"[biufUSO]\d{1,6}", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}")
        self.dtype = np.dtype(object if code.startswith("O") else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        is_big_endian = state[1] == ">"  # the rest of the state is ignored
        self.dtype = self.dtype.newbyteorder(">" if is_big_endian else "<")


class _Array(np.ndarray):
    """An array that checks the state that a pickle gives it."""

    def __setstate__(self, state: Any) -> None:
        _, shape, item_type, is_fortran_order, content = state
        if type(item_type) is not _Dtype:
            raise pickle.UnpicklingError(_DAMAGED_ARRAY)
        if item_type.dtype.hasobject and len(content) != math.prod(shape):
            raise pickle.UnpicklingError(_DAMAGED_ARRAY)
        super().__setstate__((1, shape, item_type.dtype, is_fortran_order, content))
        _check_array(self, content)


def _check_array(array: np.ndarray, content: Any) -> None:
    """Refuse an array whose later use could fail, or could make far more items than its `content` has bytes."""
    items = math.prod(max(1, length) for length in array.shape)
    if items > len(content) + _MAX_ITEMS_WITHOUT_BYTES:
        raise pickle.UnpicklingError(_DAMAGED_ARRAY)
    if array.dtype.kind == "U":
        array.tolist()  # raises on a character that Unicode lacks


def _array_from_bytes(content: bytes, item_type: _Dtype, shape: Any = -1, order: Any = "C") -> np.ndarray:
    if not isinstance(content, bytes | bytearray):
        raise pickle.UnpicklingError(_DAMAGED_ARRAY)
    array = np.frombuffer(bytes(content), item_type.dtype).reshape(shape, order=order)
    _check_array(array, content)
    return array


def _scalar_from_bytes(item_type: _Dtype, content: bytes) -> Any:
    if not content:
        return ""  # only an empty string has no bytes
    return _array_from_bytes(content, item_type).item()


# For each name that a pickle may ask for, the function that is called in its place.
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": lambda: None,  # only ever an argument of _reconstruct
    "numpy.dtype": lambda code, *_: _Dtype(code),
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.multiarray.scalar": _scalar_from_bytes,
    "numpy.core.numeric._frombuffer": _array_from_bytes,
    "collections.OrderedDict": lambda pairs=(): dict(pairs),
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # how protocols up to 2 store bytes
    "__builtin__.bytes": lambda: b"",
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        numpy_1_module = module.replace("numpy._core", "numpy.core")  # NumPy 2 renamed it
        replacement = _REPLACEMENTS.get(f"{numpy_1_module}.{name}")
        if replacement is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and loading that could run code")
        # A new function each time, since a pickle can set attributes on what it is given.
        return lambda *arguments: replacement(*arguments)
