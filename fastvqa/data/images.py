"""Files, arrays and PIL images as RGB pictures, the right way up."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fastvqa.utils.errors import InputError

Picture = str | PathLike[str] | IO[bytes] | Image.Image | NDArray[Any]
PictureReader = Callable[[Picture], Image.Image]

MAX_PIXELS = 170_000_000  # just below the size at which Pillow itself refuses
# Goes into the record of what made a folder's features: how pictures of more than 8 bits were brought down to 8.
WHITE_POINT = {"white": "brightest"}
# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_DEEP_MODES = ("I", "F")


def picture_reader(encoder: Mapping[str, str] | None) -> PictureReader:
    """Reads pictures as they were read for the data, or the run, that has this record of its encoder."""
    return partial(open_image, white=(WHITE_POINT | dict(encoder or {}))["white"])


def open_image(picture: Picture, white: str = WHITE_POINT["white"]) -> Image.Image:
    """An array is [H, W] or [H, W, 1, 3 or 4], in RGB order. An open file is read from its start, and left open."""
    try:
        if isinstance(picture, np.ndarray):
            return _as_rgb(_from_array(picture, white), white)
        if isinstance(picture, Image.Image):
            return _as_rgb(picture, white)
        if not isinstance(picture, str | PathLike) and not hasattr(picture, "read"):
            raise ValueError("give a path, a file opened for bytes, a PIL image or a NumPy array")
        with _open(picture) as opened:
            return _as_rgb(opened, white)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = picture if isinstance(picture, str | PathLike) else f"this {type(picture).__name__}"
        raise InputError(f"{name} cannot be read as an image: {error}") from error


def is_deep(path: str) -> bool:
    """Whether a picture has more than 8 bits, by its header. One that cannot be opened is taken to have 8."""
    try:
        with _open(path) as image:
            return image.mode.startswith(_DEEP_MODES)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False


def _open(file: Any) -> Image.Image:
    Image.init()
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _from_array(array: NDArray[Any], white: str) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype.kind not in "biuf" or not array.size or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(f"it must be numbers [height, width] or [height, width, 3], got {array.dtype} {array.shape}")
    _check_size(array.shape[1], array.shape[0])
    return Image.fromarray(array if array.dtype in (np.uint8, np.bool_) else _eight_bits(array, white))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} × {height} is past the limit of {MAX_PIXELS:,} pixels")


def _eight_bits(array: NDArray[Any], white: str) -> NDArray[np.uint8]:
    """Pillow would clip at 255. Scans often use 10 or 12 of their 16 bits, so the picture itself says what is white."""
    values = array.astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    values -= min(values.min(), 0)
    brightest, is_float = float(values.max()), array.dtype.kind == "f"
    if white == "brightest":
        level = max(brightest, 1 if is_float else 255)
    else:
        level = 1 if is_float and brightest <= 1 else 2 ** max(8, int(brightest).bit_length()) - 1
    return (values * (255 / level)).round().clip(0, 255).astype(np.uint8)


def _as_rgb(image: Image.Image, white: str) -> Image.Image:
    _check_size(*image.size)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(_DEEP_MODES):
        image = Image.fromarray(_eight_bits(np.asarray(image), white))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
