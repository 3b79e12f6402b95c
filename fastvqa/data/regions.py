"""One image's features as an encoder or a file gives them, and their conversion to the stored form.

A region is a part of an image, such as a detected object or a cell of a grid. It has a feature vector and a box.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastvqa.utils.errors import InputError

MAX_REGIONS = 4096  # of one image
MAX_WIDTH = 16_384  # of one region's feature vector
WHOLE_IMAGE_BOX = np.array([0.0, 0, 1, 1])  # the stored box of a region that came without one

_MAX_FLOAT16 = float(np.finfo(np.float16).max)
_MIN_VALUES_FOR_TORCH = 2048  # from here on, its speed with float16 outweighs the higher cost of a call


class Regions(NamedTuple):
    """The K regions of one image, each with D features."""

    key: str  # the image's name in the feature store
    features: NDArray[Any]  # [K, D]
    boxes: NDArray[Any] | None = None  # [K, 4] left, top, right and bottom, in pixels
    size: tuple[int, int] | None = None  # the image's width and height, in pixels
    path: str | None = None  # the image's file; None for imported features
    patient: str = ""  # the hashed patient that the file names, if it is a DICOM file
    file_hash: str = ""  # the content hash of the file, if it is to be stored
    is_flat: bool = False  # whether the image was read as nearly one colour


def to_stored_arrays(image: Regions, where: str, width: int | None) -> tuple[NDArray[np.float16], NDArray[np.float32]]:
    """Check an image's regions, and convert them to the form in which they are stored.

    Args:
        image: The regions.
        where: Their origin, such as a file's name, for error messages.
        width: The D that the features must have, or None for any.

    Returns:
        The features [K, D] in float16, and the boxes [K, 4] in float32, as fractions of the image's sides.

    Raises:
        InputError: If the features or the boxes have a wrong shape, or values that cannot be stored.
    """
    _check_shape(image.features, where, width)
    features = _as_float16(image.features, where)
    return features, np.ascontiguousarray(_relative_boxes(image, where), dtype="<f4")


def _check_shape(features: NDArray[Any], where: str, width: int | None) -> None:
    """Refuse features that are not a matrix, within the size limits, of numbers."""
    if features.ndim != 2 or features.dtype.kind not in "fiu" or not features.size:
        raise InputError(f"{where}: features must be numbers [regions, width], got {features.dtype} {features.shape}")
    if len(features) > MAX_REGIONS or features.shape[1] > MAX_WIDTH:
        raise InputError(f"{where}: {features.shape} is past the limit of {MAX_REGIONS} regions of width {MAX_WIDTH}")
    if width is not None and features.shape[1] != width:
        raise InputError(f"{where}: features have width {features.shape[1]}, where {width} is expected")


def _as_float16(features: NDArray[Any], where: str) -> NDArray[np.float16]:
    """Return the features as a contiguous array of float16, and refuse values that do not fit into that type."""
    if features.size < _MIN_VALUES_FOR_TORCH or features.dtype not in (np.float16, np.float32):
        _check_range(float(features.min()), float(features.max()), where)
        return np.ascontiguousarray(features, dtype="<f2")
    tensor = torch.from_numpy(np.require(features, requirements=["C", "A", "W"]))
    lowest, highest = torch.aminmax(tensor)
    _check_range(lowest.item(), highest.item(), where)
    return tensor.half().numpy()


def _check_range(lowest: float, highest: float, where: str) -> None:
    largest = max(highest, -lowest)
    if not math.isfinite(largest):
        raise InputError(f"{where}: features hold NaN or infinity")
    if largest > _MAX_FLOAT16:
        raise InputError(f"{where}: features are too large: {largest:.3g} is past float16's range of ±65504")


def _relative_boxes(image: Regions, where: str) -> NDArray[Any]:
    """Return the boxes [K, 4] as fractions of the image's width and height."""
    boxes = image.boxes
    count = len(image.features)
    if boxes is None:
        return WHOLE_IMAGE_BOX[None].repeat(count, 0)
    if boxes.shape != (count, 4) or not np.isfinite(boxes).all():
        raise InputError(f"{where}: boxes must be {count} rows of 4 finite numbers, got shape {boxes.shape}")
    # If the image's size is not known, the extent of its boxes is the best guess at it.
    sides = np.maximum(image.size or boxes[:, 2:].max(0), 1)
    return boxes / np.concatenate([sides, sides])
