"""Decodes files, arrays and PIL images into 8-bit RGB images that look as a viewer would show them.

An image is turned upright by its EXIF orientation, laid over white where it is transparent, and scaled down if it has
more than 8 bits (see `fastvqa.vision.bit_depth`). DICOM files are read by `fastvqa.vision.dicom`.
"""

import struct
import warnings
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fastvqa.data.encoder_config import DEFAULT_WHITE, EncoderConfig
from fastvqa.data.store import ImageLoader
from fastvqa.utils.errors import InputError
from fastvqa.vision import bit_depth, dicom

ImageInput = str | PathLike[str] | IO[bytes] | Image.Image | NDArray[Any]

FULL_SIZE = "full size"  # the key in `Image.info` for the original size of a JPEG that may have been decoded smaller
MAX_PIXELS = 170_000_000  # just below the size at which Pillow itself refuses an image
# The formats that are read. Pillow would hand some others to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
# What makes an image upright, for each value of its EXIF orientation.
_UPRIGHT_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPS_WIDTH_AND_HEIGHT = [_UPRIGHT_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)]


class UnreadableImageError(InputError):
    """An image could not be decoded.

    Attributes:
        image: The very object that was given, so that a caller can find it among many with `is`.
    """

    def __init__(self, message: str, image: ImageInput | None = None) -> None:
        super().__init__(message)
        self.image = image


def open_image(image: ImageInput, white: str = DEFAULT_WHITE, draft_side: int | None = None) -> Image.Image:
    """Decode an image into upright 8-bit RGB.

    Args:
        image: A path; a file opened for bytes, which is read from its start and left open; a PIL image; or an array
            [H, W] or [H, W, channels], with 1, 3 (RGB) or 4 (RGBA) channels.
        white: The rule that scales an image of more than 8 bits, as `fastvqa.vision.bit_depth` describes.
        draft_side: If given, a JPEG file may be decoded at a reduced size, with sides of at least this many pixels.
            Its original width and height are then in `info[FULL_SIZE]`.

    Raises:
        UnreadableImageError: If the image is missing, damaged, too large or of an unsupported kind.
    """
    try:
        return _decode(image, white, draft_side)
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, decoders raise errors of every kind
        cause = str(error)
        if isinstance(error, Image.UnidentifiedImageError):  # whose text only repeats the file's name or address
            cause = "it is damaged, or not in a format that fastvqa reads"
        raise UnreadableImageError(f"{_describe(image)} cannot be read as an image: {cause}", image) from error


def image_loader(encoder: EncoderConfig | None) -> ImageLoader:
    """Return a function that decodes images at their full size, with the scaling that this encoder's images had."""
    white = encoder.white if encoder else DEFAULT_WHITE
    return partial(open_image, white=white)


def has_high_bit_depth(path: str) -> bool:
    """Return whether a file's header says that its image has more than 8 bits. False if it cannot be opened."""
    try:
        with _open_with_pillow(path) as image:
            return bit_depth.is_deep_grey(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False


def _describe(image: ImageInput) -> str:
    """Return what an error message calls an image."""
    if isinstance(image, str | PathLike):
        return str(image)
    if isinstance(image, np.ndarray):
        return "the given array"
    if hasattr(image, "read"):
        return "the given file"
    return f"the given {type(image).__name__}"


def _decode(image: ImageInput, white: str, draft_side: int | None) -> Image.Image:
    """Do the work of `open_image`, and let any error through."""
    if isinstance(image, np.ndarray):
        return _to_upright_rgb(_from_array(image, white), white)
    if isinstance(image, Image.Image):
        return _to_upright_rgb(image, white)
    if not isinstance(image, str | PathLike) and not hasattr(image, "read"):
        raise ValueError("give a path, a file opened for bytes, a PIL image or a NumPy array")
    if dicom.is_dicom(image):
        return Image.fromarray(dicom.display_pixels(image, _check_size)).convert("RGB")

    with _open_with_pillow(image) as opened:
        full_size = opened.size
        _check_size(*full_size)
        # Only a JPEG's decoder can reduce the size; for other formats, `draft` returns None.
        is_draft = draft_side and opened.draft(None, (draft_side, draft_side))
        decoded = _to_upright_rgb(opened, white)
        if is_draft:
            is_sideways = _upright_transpose(opened) in _SWAPS_WIDTH_AND_HEIGHT
            decoded.info[FULL_SIZE] = full_size[::-1] if is_sideways else full_size
        return decoded


def _open_with_pillow(file: Any) -> Image.Image:
    """Read the header of a file in one of `_FORMATS`. `_check_size` takes the place of Pillow's warning about size."""
    Image.init()  # which fills `Image.OPEN` with the formats that this build of Pillow has
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _from_array(array: NDArray[Any], white: str) -> Image.Image:
    """Convert an array of numbers, [H, W] or [H, W, channels], into an image of at most 8 bits."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_numbers = array.dtype.kind in "biuf" and array.size > 0
    is_grey = array.ndim == 2
    is_colour = array.ndim == 3 and array.shape[2] in (3, 4)
    if not has_numbers or not (is_grey or is_colour):
        raise ValueError(f"it must be numbers [height, width] or [height, width, 3], got {array.dtype} {array.shape}")
    _check_size(width=array.shape[1], height=array.shape[0])
    if array.dtype not in (np.uint8, np.bool_):
        array = bit_depth.array_to_eight_bits(array, white)
    return Image.fromarray(array)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} × {height} is past the limit of {MAX_PIXELS:,} pixels")


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition that the image's EXIF orientation asks for, if any.

    `ImageOps.exif_transpose` is not used, because it also writes every other tag back, and fails on a malformed one.
    """
    with suppress(SyntaxError, struct.error):  # damaged EXIF, which viewers ignore too
        return _UPRIGHT_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_upright_rgb(image: Image.Image, white: str) -> Image.Image:
    """Return an upright 8-bit RGB copy of an image, without metadata."""
    _check_size(*image.size)
    image.load()  # before the orientation is read, since Pillow makes a TIFF upright while it loads it
    transpose = _upright_transpose(image)
    if bit_depth.is_deep_grey(image):
        image = bit_depth.grey_to_eight_bits(image, white)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # with its EXIF, the result would be turned a second time if it were opened again
    if transpose is None:
        return image
    return image.transpose(transpose)
