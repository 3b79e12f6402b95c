"""Reads one image's region features from another tool's .npy, .npz or .pth file, or from arrays in memory.

Feature extractors disagree on what they call the features, the boxes and the image's size, and on the order of the
axes. This module knows the usual names and layouts, and refuses an array whose axes it cannot tell apart. Throughout,
"width" is the length of a region's feature vector, `key` is the image's name in the feature store, and `where` names
the source in error messages. No file is loaded in a way that could run code.
"""

import base64
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastvqa.data.regions import MAX_REGIONS, MAX_WIDTH, Regions
from fastvqa.utils.errors import InputError, as_input_error
from fastvqa.utils.pickles import load_plain

_MAX_VALUES = MAX_REGIONS * MAX_WIDTH
MAX_FILE_BYTES = 9 * _MAX_VALUES  # 8 for each float64, and room for the boxes
TOO_LARGE = f"is past the limit of {MAX_REGIONS} regions of width {MAX_WIDTH}"  # the end of an error message

# The names that extractors give the fields, in order of preference.
_FEATURE_NAMES = ("features", "x", "feat", "feats", "image_features", "arr_0")
_BOX_NAMES = ("boxes", "bbox", "image_bb")
_SIZE_NAMES = (("image_width", "image_height"), ("image_w", "image_h"), ("img_w", "img_h"))

# Without boxes, a matrix with this many rows or more, and this many columns or fewer, may well be [width, regions].
_MIN_USUAL_WIDTH = 512
_MAX_USUAL_REGIONS = 100

_NPY_HEADER_BYTES = 128  # to which NumPy pads the header of an array of numbers
_npy_layouts: dict[tuple[bytes, int], tuple[tuple[int, ...], np.dtype[Any]]] = {}  # by a file's header and size


def read_array(path: Path) -> np.memmap:
    """Map a .npy file into memory, read-only. One that holds pickled objects is refused."""
    with as_input_error(path, ValueError, EOFError, problem="is not a whole .npy array of numbers"):
        return np.lib.format.open_memmap(path, "r")


def read_regions(path: Path, key: str) -> Regions:
    """Read one image's regions from a .npz, .pth or .pt file. A file with any other suffix is read as .npy.

    If `NAME_info.npy` lies beside it, as MMF writes it, that file supplies the boxes and the image's size.

    Raises:
        InputError: If the file is damaged or too large, or its features cannot be identified.
    """
    _check_file_size(path)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        fields = _read_npz(path)
    elif suffix in (".pth", ".pt"):
        fields = _read_torch(path)
    else:
        fields = {"features": _read_npy(path)}

    info_name = f"{os.path.splitext(path)[0]}_info.npy"
    if os.path.isfile(info_name):
        info_path = Path(info_name)
        _check_file_size(info_path)
        info = load_plain(info_path.read_bytes(), info_name)
        if isinstance(info, dict):
            fields = info | fields
    return regions_from_fields(fields, key, str(path))


def _check_file_size(path: Path) -> None:
    """Refuse a file that is too large to be one image's features. A zip archive counts at its unpacked size."""
    size = path.stat().st_size
    if path.suffix.lower() != ".npy" and zipfile.is_zipfile(path):
        with as_input_error(path, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} {TOO_LARGE}")


def _read_npy(path: Path) -> NDArray[Any]:
    """Read a .npy file of numbers.

    Parsing a header takes NumPy longer than reading a small array, and a folder's files share a few headers. So a file
    that begins and is as long as one that NumPy has read is taken for an array of the same layout.
    """
    content = np.fromfile(path, np.uint8)
    start = content[:_NPY_HEADER_BYTES].tobytes()
    layout = _npy_layouts.get((start, len(content)))
    if layout:
        shape, dtype = layout
        return content[_NPY_HEADER_BYTES:].view(dtype).reshape(shape)
    array = read_array(path)
    has_usual_layout = array.offset == _NPY_HEADER_BYTES and array.offset + array.nbytes == len(content)
    if has_usual_layout and array.flags.c_contiguous and len(_npy_layouts) < MAX_REGIONS:
        _npy_layouts[start, len(content)] = (array.shape, array.dtype)
    return array


def _read_npz(path: Path) -> dict[str, Any]:
    """Return the arrays of a .npz file by name. Those that are not needed are not loaded, and are None."""
    known_names = set(_FEATURE_NAMES).union(_BOX_NAMES, *_SIZE_NAMES)
    with as_input_error(path, Exception, problem="is not a whole .npz file of numbers"), path.open("rb") as file:
        arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
        fields: dict[str, Any] = dict.fromkeys(arrays)
        for name in arrays:
            if name in known_names or len(arrays) == 1:
                fields[name] = arrays[name]
        return fields


def _read_torch(path: Path) -> dict[str, Any]:
    """Return the fields of a file from `torch.save`. Anything but a dict is taken to be the features."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged, or holds more than tensors, and loading that could run code") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path} is cut off or damaged: {error}") from error
    if isinstance(content, dict):
        return content
    return {"features": content}


def regions_from_fields(fields: Mapping[str, Any], key: str, where: str) -> Regions:
    """Return the regions in a record of named arrays: features and, optionally, boxes and the image's size.

    Raises:
        InputError: If no field is recognisably the features, or a field does not hold what its name says.
    """
    features = _find_features(fields, where)
    boxes = next((fields[name] for name in _BOX_NAMES if fields.get(name) is not None), None)
    with as_input_error(where, ValueError, TypeError, OverflowError, RuntimeError, problem="is damaged"):
        if isinstance(features, str | bytes) and boxes is not None:  # ViLBERT's LMDB keeps both as base64 of float32
            boxes = np.frombuffer(base64.b64decode(boxes), "<f4").reshape(-1, 4)
            features = np.frombuffer(base64.b64decode(features), "<f4").reshape(len(boxes), -1)
        size = _find_size(fields)
    if boxes is not None:
        boxes = _boxes_in_pixels(_as_array(boxes, where), size)
    return regions_from_array(key, _as_array(features, where), boxes, size, where)


def _find_features(fields: Mapping[str, Any], where: str) -> Any:
    """Return the field that has one of the usual names of features, or else the only field."""
    for name in _FEATURE_NAMES:
        if name in fields:
            return fields[name]
    if len(fields) == 1:
        return next(iter(fields.values()))
    names = ", ".join(map(str, list(fields)[:20]))
    raise InputError(f"{where} has {names}, and the features must be named one of {', '.join(_FEATURE_NAMES)}")


def _find_size(fields: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the image's width and height in pixels, or None if the fields do not give a positive size."""
    for width_name, height_name in _SIZE_NAMES:
        if fields.get(width_name) is not None and height_name in fields:
            size = (_as_int(fields[width_name]), _as_int(fields[height_name]))
            return size if min(size) > 0 else None
    return None


def _as_int(value: Any) -> int:
    """Convert a number, its text, or an array or tensor of one element."""
    if hasattr(value, "item"):
        value = value.item()
    return int(value)


def _as_array(value: Any, where: str) -> NDArray[Any]:
    """Convert a dense tensor, or a list of boxes, to an array. Refuse all else but an array of numbers."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        if value.numel() > _MAX_VALUES:  # an expanded tensor is small on disk, so the file's size did not show this
            raise InputError(f"{where}: {tuple(value.shape)} {TOO_LARGE}")
        value = value.detach().cpu().float().numpy()
    if isinstance(value, list) and len(value) <= MAX_REGIONS and all(_is_box(row) for row in value):
        value = np.array(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu":
        found = getattr(value, "dtype", type(value).__name__)
        raise InputError(f"{where}: expected an array of numbers, got {found}")
    return np.asarray(value)


def _is_box(row: Any) -> bool:
    return isinstance(row, list | tuple) and len(row) == 4 and all(isinstance(side, int | float) for side in row)


def _boxes_in_pixels(boxes: NDArray[Any], size: tuple[int, int] | None) -> NDArray[Any]:
    """Scale boxes that are fractions of the image's sides up to pixels, if the image's size is known."""
    has_shape_of_boxes = boxes.shape[-1:] == (4,) and boxes.size > 0  # any other shape is refused when it is stored
    if size and has_shape_of_boxes and boxes.max() <= 1:
        return boxes * np.tile(size, 2)
    return boxes


def regions_from_array(
    key: str, array: NDArray[Any], boxes: NDArray[Any] | None, size: tuple[int, int] | None, where: str
) -> Regions:
    """Arrange one image's features as [regions, width].

    Args:
        key: The image's name in the feature store.
        array: One vector [width], a matrix [regions, width], or a feature map [H, W, width] or [width, H, W]. Any of
            them may be in a batch of one. With boxes, a matrix may also be [width, regions].
        boxes: [regions, 4] in pixels, perhaps in a batch of one, or None. A feature map without boxes gets its cells.
        size: The image's width and height in pixels, or None.
        where: The source, for error messages.

    Raises:
        InputError: If the array is too large, or it is not clear which of its axes is the width.
    """
    shape = array.shape
    if array.size > _MAX_VALUES:
        raise InputError(f"{where}: {shape} {TOO_LARGE}")
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    if boxes is not None and boxes.ndim == 3 and len(boxes) == 1:
        boxes = boxes[0]

    if array.ndim == 1:
        return Regions(key, array.reshape(1, -1), boxes, size)
    if array.ndim == 0 or not array.size:  # which is refused when it is stored
        return Regions(key, array, boxes, size)
    if array.ndim == 2:
        regions = _regions_from_matrix(key, array, boxes, size)
    else:
        regions = _regions_from_feature_map(key, array, boxes, size)
    if regions is None:
        raise InputError(
            f"{where}: which axis of {list(shape)} is the width cannot be told; save it as [regions, width]"
        )
    return regions


def _regions_from_matrix(
    key: str, matrix: NDArray[Any], boxes: NDArray[Any] | None, size: tuple[int, int] | None
) -> Regions | None:
    """Return the regions of a matrix, or None if it looks transposed and there are no boxes to tell."""
    rows, columns = matrix.shape
    if boxes is None:
        may_be_transposed = rows >= _MIN_USUAL_WIDTH and columns <= _MAX_USUAL_REGIONS
        return None if may_be_transposed else Regions(key, matrix)
    box_count = boxes.size // 4
    if rows != box_count and columns == box_count:
        matrix = matrix.T
    return Regions(key, matrix, boxes, size)


def _regions_from_feature_map(
    key: str, array: NDArray[Any], boxes: NDArray[Any] | None, size: tuple[int, int] | None
) -> Regions | None:
    """Return a region for each cell of [H, W, width] or [width, H, W], or None if the array is clearly neither."""
    if array.ndim != 3:
        return None
    first, middle, last = array.shape
    if _is_clearly_the_width(first, sides=(middle, last)):
        array = array.transpose(1, 2, 0)
    elif not _is_clearly_the_width(last, sides=(first, middle)):
        return None
    rows, columns, _ = array.shape
    if boxes is None:
        row, column = np.divmod(np.arange(rows * columns), columns)
        boxes = np.stack([column, row, column + 1, row + 1], 1)
        size = None  # these boxes are measured in cells, and without a size their extent is taken for the whole image
    return Regions(key, array.reshape(rows * columns, -1), boxes, size)


def _is_clearly_the_width(length: int, sides: tuple[int, int]) -> bool:
    """Return whether an axis is longer than both of two equal `sides`, or at least twice as long as unequal ones."""
    if sides[0] == sides[1]:
        return length > sides[0]
    return length >= 2 * max(sides)
