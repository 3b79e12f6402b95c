"""One image's features from a .npy, .npz or .pth file, with axes that are known or refused."""

import base64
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

MAX_FILE_BYTES = 9 * MAX_REGIONS * MAX_WIDTH  # float64, with room for the boxes
TOO_LARGE = f"is past the limit of {MAX_REGIONS} regions of width {MAX_WIDTH}"
_FEATURES = ("features", "x", "feat", "feats", "image_features", "arr_0")
_BOXES = ("boxes", "bbox", "image_bb")
_SIZES = (("image_width", "image_height"), ("image_w", "image_h"), ("img_w", "img_h"))


def read_array(path: Path) -> NDArray[Any]:
    with as_input_error(path, ValueError, EOFError, problem="is not a whole .npy array of numbers"):
        return np.lib.format.open_memmap(path, "r")  # which refuses pickled objects


def read_regions(path: Path, key: str) -> Regions:
    """MMF keeps the boxes of NAME.npy in NAME_info.npy."""
    suffix, info = path.suffix.lower(), path.with_name(f"{path.stem}_info.npy")
    _check_size(path)
    if suffix == ".npz":
        fields = _npz_fields(path)
    elif suffix in (".pth", ".pt"):
        fields = _torch_fields(path)
    else:
        fields = {"features": read_array(path)}
    if info.is_file():
        _check_size(info)
        notes = load_plain(info.read_bytes(), str(info))
        fields = (notes if isinstance(notes, dict) else {}) | fields
    return regions_from_fields(fields, key, str(path))


def _check_size(path: Path) -> None:
    size = path.stat().st_size
    if path.suffix.lower() != ".npy" and zipfile.is_zipfile(path):
        with as_input_error(path, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} {TOO_LARGE}")


def _npz_fields(path: Path) -> dict[str, Any]:
    names = (*_FEATURES, *_BOXES, *(name for pair in _SIZES for name in pair))
    with as_input_error(path, Exception, problem="is not a whole .npz file of numbers"), path.open("rb") as file:
        arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
        return {name: arrays[name] if name in names or len(arrays) == 1 else None for name in arrays}


def _torch_fields(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged, or holds more than tensors, and loading that could run code") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path} is cut off or damaged: {error}") from error
    return content if isinstance(content, dict) else {"features": content}


def _numbers(value: Any, where: str) -> NDArray[Any]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        if value.numel() > MAX_REGIONS * MAX_WIDTH:  # an expanded tensor is small on disk
            raise InputError(f"{where}: {tuple(value.shape)} {TOO_LARGE}")
        value = value.detach().cpu().float().numpy()
    if isinstance(value, list) and len(value) <= MAX_REGIONS and all(_is_box(row) for row in value):
        value = np.array(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu":
        raise InputError(f"{where}: expected an array of numbers, got {getattr(value, 'dtype', type(value).__name__)}")
    return np.asarray(value)


def _is_box(row: Any) -> bool:
    return isinstance(row, list | tuple) and len(row) == 4 and all(isinstance(side, int | float) for side in row)


def regions_from_fields(fields: Mapping[str, Any], key: str, where: str) -> Regions:
    """From named arrays, under the names that the usual extractors give them."""
    name = next((name for name in _FEATURES if name in fields), next(iter(fields)) if len(fields) == 1 else None)
    if name is None:
        names = ", ".join(map(str, list(fields)[:20]))
        raise InputError(f"{where} has {names}, and the features must be named one of {', '.join(_FEATURES)}")
    features, boxes = fields[name], next((fields[name] for name in _BOXES if fields.get(name) is not None), None)
    sides = next(([fields[w], fields[h]] for w, h in _SIZES if fields.get(w) is not None and h in fields), None)
    with as_input_error(where, ValueError, TypeError, OverflowError, RuntimeError, problem="is damaged"):
        if isinstance(features, str | bytes) and boxes is not None:  # ViLBERT's LMDB keeps the cells of a TSV row
            boxes = np.frombuffer(base64.b64decode(boxes), "<f4").reshape(-1, 4)
            features = np.frombuffer(base64.b64decode(features), "<f4").reshape(len(boxes), -1)
        width, height = (int(side.item() if hasattr(side, "item") else side) for side in sides or (0, 0))
    size = (width, height) if width > 0 and height > 0 else None
    boxes = None if boxes is None else _numbers(boxes, where)
    if size and boxes is not None and boxes.shape[-1:] == (4,) and boxes.size and boxes.max() <= 1:
        boxes = boxes * np.tile(size, 2)  # they are shares already
    return regions_from_array(key, _numbers(features, where), boxes, size, where)


def regions_from_array(
    key: str, array: NDArray[Any], boxes: NDArray[Any] | None, size: tuple[int, int] | None, where: str
) -> Regions:
    """`array` is [width], [regions, width], [h, w, width] or [width, h, w], perhaps in a batch of one."""
    shape = array.shape
    if array.size > MAX_REGIONS * MAX_WIDTH:
        raise InputError(f"{where}: {shape} {TOO_LARGE}")
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    if boxes is not None and boxes.ndim == 3 and len(boxes) == 1:
        boxes = boxes[0]
    if array.ndim < 2 or not array.size:
        return Regions(key, array.reshape(1, -1) if array.ndim == 1 else array, boxes, size)
    if array.ndim == 2 and boxes is not None:  # their number says which axis is the regions'
        return Regions(key, array.T if len(array) != boxes.size // 4 == array.shape[1] else array, boxes, size)
    if array.ndim == 2 and not (len(array) >= 512 and array.shape[1] <= 100):
        return Regions(key, array)
    if array.ndim == 3 and _is_width(*array.shape):
        array = array.transpose(1, 2, 0)
    elif array.ndim != 3 or not _is_width(*array.shape[::-1]):
        raise InputError(
            f"{where}: which axis of {list(shape)} is the width cannot be told; save it as [regions, width]"
        )
    height, width = array.shape[:2]
    if boxes is None:
        rows, columns = np.divmod(np.arange(height * width), width)
        boxes, size = np.stack([columns, rows, columns + 1, rows + 1], 1), None  # their extent is the picture
    return Regions(key, array.reshape(height * width, -1), boxes, size)


def _is_width(length: int, *sides: int) -> bool:
    return length > max(sides) and (sides[0] == sides[1] or length >= 2 * max(sides))
