"""Files, arrays and PIL images as RGB pictures, as their owners see them."""

import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fastvqa.data.encoder_config import DEFAULT_WHITE, EncoderConfig
from fastvqa.utils.errors import InputError
from fastvqa.vision import dicom

ImageInput = str | PathLike[str] | IO[bytes] | Image.Image | NDArray[Any]
ImageLoader = Callable[[ImageInput], Image.Image]
Encoded = TypeVar("Encoded")

FULL_SIZE = "full size"
MAX_PIXELS = 170_000_000  # just below the size at which Pillow itself refuses
# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_DEEP_MODES = ("I", "F")
_AT_ONCE = 1024  # pictures given to an encoder; a multiple of its batch size
_NO_DATA_TAG = 42113  # GDAL's
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_TURNS[orientation] for orientation in (5, 6, 7, 8)]


class UnreadableImageError(InputError):
    """`picture` is the very object that was given, by which a caller finds it among many."""

    def __init__(self, message: str, picture: ImageInput | None = None) -> None:
        super().__init__(message)
        self.picture = picture


def image_loader(encoder: EncoderConfig | None) -> ImageLoader:
    """Reads pictures as they were read for the data, or the run, that has this record of its encoder."""
    return partial(open_image, white=encoder.white if encoder else DEFAULT_WHITE)


def open_image(picture: ImageInput, white: str = DEFAULT_WHITE, enough: int | None = None) -> Image.Image:
    """An array is [H, W] or [H, W, 1, 3 or 4], in RGB order. An open file is read from its start, and left open.

    A JPEG file may come smaller, down to sides of `enough` pixels, and then has its own size as `info[FULL_SIZE]`.
    """
    try:
        if isinstance(picture, np.ndarray):
            return _as_rgb(_from_array(picture, white), white)
        if isinstance(picture, Image.Image):
            return _as_rgb(picture, white)
        if not isinstance(picture, str | PathLike) and not hasattr(picture, "read"):
            raise ValueError("give a path, a file opened for bytes, a PIL image or a NumPy array")
        if dicom.is_dicom(picture):
            return Image.fromarray(dicom.display_pixels(picture, _check_size)).convert("RGB")
        with _open(picture) as opened:
            _check_size(*(size := opened.size))
            is_jpeg = enough and opened.draft(None, (enough, enough))
            image = _as_rgb(opened, white)
            if is_jpeg:
                image.info[FULL_SIZE] = size[::-1] if _turn(opened) in _SIDEWAYS else size
            return image
    except MemoryError:
        raise
    except Exception as error:  # decoders meet a damaged file with errors of every kind
        name = picture if isinstance(picture, str | PathLike) else f"this {type(picture).__name__}"
        raise UnreadableImageError(f"{name} cannot be read as an image: {error}", picture) from error


def encode_readable(
    encode: Callable[[list[ImageInput], list[str]], Iterable[Encoded]],
    pictures: Mapping[str, ImageInput],
    keys: Sequence[str],
    causes: dict[str, str],
) -> Iterator[Encoded]:
    """Encodes the pictures of `keys`. One that cannot be read goes into `causes`, and the others go on without it."""
    for start in range(0, len(keys), _AT_ONCE):
        waiting = list(keys[start : start + _AT_ONCE])
        while waiting:
            try:
                for encoded in encode([pictures[key] for key in waiting], list(waiting)):
                    del waiting[0]
                    yield encoded
            except UnreadableImageError as error:
                key = next(key for key in waiting if pictures[key] is error.picture)
                causes[key] = str(error)
                waiting.remove(key)


def has_high_bit_depth(path: str) -> bool:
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
    if white != "power of two":
        level = max(brightest, 1 if is_float else 255)
    else:
        level = 1 if is_float and brightest <= 1 else 2 ** max(8, int(brightest).bit_length()) - 1
    return (values * (255 / level)).round().clip(0, 255).astype(np.uint8)


def _deep_grey(image: Image.Image, white: str) -> Image.Image:
    """A pixel that holds no data is black, and has no say in the scale."""
    values = np.asarray(image)
    if white != DEFAULT_WHITE:
        return Image.fromarray(_eight_bits(values, white))
    tags = getattr(image, "tag_v2", {})
    has_data = np.isfinite(values)
    with suppress(KeyError, ValueError), np.errstate(over="ignore"):
        has_data &= values.astype(np.float32) != np.float32(tags[_NO_DATA_TAG])
    if not np.isfinite(values).any():
        raise ValueError("it holds only NaN or infinity")
    grey = _eight_bits(np.where(has_data, values, 0), white)
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # Pillow heeds that only up to 8 bits
    return Image.fromarray((255 - grey if white_is_zero else grey) * has_data)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes every other tag back, and fails on one that is malformed."""
    with suppress(SyntaxError, struct.error):  # damaged EXIF, which viewers pass over
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_rgb(image: Image.Image, white: str) -> Image.Image:
    _check_size(*image.size)
    image.load()  # which turns a TIFF
    turn = _turn(image)
    if image.mode.startswith(_DEEP_MODES):
        image = _deep_grey(image, white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or it would be turned again when it is read again
    return image if turn is None else image.transpose(turn)
