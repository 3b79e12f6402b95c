"""Decodes files, arrays and PIL images into 8-bit RGB images that look as a viewer would show them.

An image is known by its content, whatever its suffix: JPEG, PNG, TIFF, WebP, AVIF, JPEG 2000, BMP, GIF, PPM or DICOM.
It is read as upright RGB. One that cannot be read is a bad row. `prepare` encodes all the others before it stops, so a
second try with `--skip-bad-rows` is quick.

- A transparent image is laid on white. If nothing shows there, it is laid on black, or loses its transparency.
- With more than 8 bits, the brightest value becomes white. Integers up to 255 and floats up to 1 keep their brightness.
  A narrow range, such as a CT's, is stretched from black to white.
- Of a TIFF file, the first three bands are red, green and blue. A fourth that is almost nowhere opaque is taken for
  infrared, and left out. NaN, infinity, float32's extremes and GDAL's no-data value are black.
- A DICOM file gets its rescaling, its table or first window, and its polarity. Lossless JPEG and JPEG-LS need the
  decoder that the message names. The file's patient becomes its questions' group, unless you give `--column group=`.
  That is its `PatientID`, or else its `PatientName` or its study.
- A file of several pages, slices or frames is a bad row: save the one that is meant. Of a pyramid, or a file with a
  thumbnail, the main image is read.
- HEIC, NIfTI, DNG, PDF, SVG and video are bad rows, whose message says what to convert them to. HEIC is left out
  because the wheels of its reader hold code under the GPL.
- A PIL image is read as Pillow decodes its current frame, so give a TIFF file, or colour of more than 8 bits, by its
  path.

`prepare` names the images that come out flat, which means that they span under 16 of the 256 levels. Such an image may
be blank, or one hot pixel may have set its scale.

Implementation:

`fastvqa.vision.tiff` and `fastvqa.vision.dicom` read their formats, and Pillow the rest. `fastvqa.vision.bit_depth`
scales what has more than 8 bits.
"""

import io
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
from fastvqa.vision import bit_depth, deep_colour, dicom, formats, limits, tiff

ImageInput = str | PathLike[str] | IO[bytes] | Image.Image | NDArray[Any]

FULL_SIZE = "full size"  # the key in `Image.info` for the original size of a JPEG that may have been decoded smaller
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
_OUTLIER_FRACTION = 0.001  # of an image's pixels, at each end of its range; such as hot pixels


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
        image: A path; a file opened for bytes, which is read from its start and left open; a PIL image, of which
            the current frame is taken; or an array [H, W] or [H, W, channels], with 1, 3 (RGB) or 4 (RGBA) channels.
        white: The rule that scales an image of more than 8 bits, as `fastvqa.vision.bit_depth` describes.
        draft_side: If given, a JPEG file may be decoded at a reduced size, with sides of at least this many pixels.
            Its original width and height are then in `info[FULL_SIZE]`.

    Raises:
        UnreadableImageError: If the image is missing, damaged, too large, of an unsupported kind, or one of several
            in its file.
    """
    try:
        return _decode(image, white, draft_side)
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, decoders raise errors of every kind
        raise UnreadableImageError(f"{_describe(image)} cannot be read as an image: {error}", image) from error


def image_loader(encoder: EncoderConfig | None) -> ImageLoader:
    """Return a function that decodes images at their full size, with the scaling that this encoder's images had."""
    white = encoder.white if encoder else DEFAULT_WHITE
    return partial(open_image, white=white)


def is_flat(pixels: NDArray[np.uint8]) -> bool:
    """Return whether an image [H, W, 3] is nearly of one colour, but for a few outliers."""
    coarse = pixels[::16, ::16]  # which clears most images, and is quick
    for sample, outlier_fraction in ((coarse, 0.1), (pixels, _OUTLIER_FRACTION)):
        ordered = np.sort(sample.reshape(-1, 3).T, kind="stable")  # [3, pixels]
        outliers = int(outlier_fraction * ordered.shape[1])
        if (ordered[:, -1 - outliers] - ordered[:, outliers]).max() >= 255 * bit_depth.FLAT_FRACTION:
            return False
    return True


def reads_differently(path: str, first: str, second: str) -> bool:
    """Return whether two rules for white make different images of a file. False if neither can read it."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        header = file.read(formats.HEADER_BYTES)
        if not (formats.is_dicom(header) or formats.is_tiff(header)):
            opened = _open_with_pillow(file, header)
            if not (_is_deep_grey(opened) or opened.has_transparency_data or deep_colour.is_deep(file, opened)):
                return False  # without decoding it
    return _pixels_or_none(path, first) != _pixels_or_none(path, second)


def _pixels_or_none(path: str, white: str) -> bytes | None:
    with suppress(UnreadableImageError):
        return open_image(path, white).tobytes()
    return None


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
    if isinstance(image, str | PathLike):
        with open(image, "rb") as file:
            return _decode_file(file, white, draft_side)
    if not hasattr(image, "read"):
        raise ValueError("give a path, a file opened for bytes, a PIL image or a NumPy array")
    return _decode_file(image, white, draft_side)


def _decode_file(file: IO[bytes], white: str, draft_side: int | None) -> Image.Image:
    """Decode a file with the library that knows its format."""
    if not (hasattr(file, "seekable") and file.seekable()):  # such as a pipe
        file = io.BytesIO(file.read())
    file.seek(0)
    header = file.read(formats.HEADER_BYTES)
    file.seek(0)
    if formats.is_dicom(header):
        return Image.fromarray(dicom.display_pixels(file, white)).convert("RGB")
    if formats.is_tiff(header) and (image := tiff.read_tiff(file, white)):
        return _to_upright_rgb(image, white)

    with _open_with_pillow(file, header) as opened:
        full_size = opened.size
        limits.check_size(*full_size)
        if opened.format not in ("MPO", "TIFF"):  # whose other frames are previews, depth maps or a second eye's view
            limits.check_single(getattr(opened, "n_frames", 1), "frames")
        if white == bit_depth.STRETCHED and deep_colour.is_deep(file, opened):
            return _to_upright_rgb(deep_colour.read(file, opened, white), white)
        # Only a JPEG's decoder can reduce the size; for other formats, `draft` returns None.
        is_draft = draft_side and opened.draft(None, (draft_side, draft_side))
        decoded = _to_upright_rgb(opened, white)
        if is_draft:
            is_sideways = _upright_transpose(opened) in _SWAPS_WIDTH_AND_HEIGHT
            decoded.info[FULL_SIZE] = full_size[::-1] if is_sideways else full_size
        return decoded


def _open_with_pillow(file: IO[bytes], header: bytes) -> Image.Image:
    """Read the header of a file in one of `_FORMATS`. `limits` takes the place of Pillow's warning about size."""
    Image.init()  # which fills `Image.OPEN` with the formats that this build of Pillow has
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError as error:  # whose text only repeats the file's name or address
        raise ValueError(formats.why_unread(header)) from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is past the limit of {limits.MAX_PIXELS:,} pixels") from error


def _from_array(array: NDArray[Any], white: str) -> Image.Image:
    """Convert an array of numbers, [H, W] or [H, W, channels], into an image of at most 8 bits."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_numbers = array.dtype.kind in "biuf" and array.size > 0
    is_grey = array.ndim == 2
    is_colour = array.ndim == 3 and array.shape[2] in (3, 4)
    if not has_numbers or not (is_grey or is_colour):
        raise ValueError(f"it must be numbers [height, width] or [height, width, 3], got {array.dtype} {array.shape}")
    limits.check_size(width=array.shape[1], height=array.shape[0])
    if array.dtype not in (np.uint8, np.bool_):
        array = bit_depth.to_eight_bits(array, white, has_alpha=is_colour and array.shape[2] == 4)
    return Image.fromarray(array)


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition that the image's EXIF orientation asks for, if any.

    `ImageOps.exif_transpose` is not used, because it also writes every other tag back, and fails on a malformed one.
    """
    with suppress(SyntaxError, struct.error):  # damaged EXIF, which viewers ignore too
        return _UPRIGHT_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_upright_rgb(image: Image.Image, white: str) -> Image.Image:
    """Return an upright 8-bit RGB copy of an image, without metadata."""
    limits.check_size(*image.size)
    image.load()  # before the orientation is read, since Pillow makes a TIFF upright while it loads it
    transpose = _upright_transpose(image)
    if _is_deep_grey(image):
        tags = getattr(image, "tag_v2", {})  # only a TIFF that the caller has opened with Pillow has them
        zero_is_white = tags.get(ExifTags.Base.PhotometricInterpretation) == tiff.WHITE_IS_ZERO
        grey = bit_depth.raster_to_eight_bits(np.asarray(image), white, tags.get(tiff.NO_DATA_TAG), zero_is_white)
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = _on_background(image.convert("RGBA"), white)
    image = image.convert("RGB")
    image.info = {}  # with its EXIF, the result would be turned a second time if it were opened again
    if transpose is None:
        return image
    return image.transpose(transpose)


def _is_deep_grey(image: Image.Image) -> bool:
    """Return whether Pillow holds an image as grey integers of more than 8 bits, or as floats."""
    return image.mode.startswith(("I", "F"))


def _on_background(image: Image.Image, white: str) -> Image.Image:
    """Lay an RGBA image over white. If nothing shows there, try black, as for white ink, and then no transparency."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if white != bit_depth.STRETCHED or _shows_anything(on_white):
        return on_white
    on_black = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    for candidate in (on_black, image):
        if _shows_anything(candidate):
            return candidate
    return on_white


def _shows_anything(image: Image.Image) -> bool:
    """Return whether any two pixels of an RGBA image differ clearly in colour."""
    sample = image.resize((16, 16), Image.Resampling.NEAREST)  # which settles it for most images, and is quick
    for pixels in (sample, image):
        ranges: Any = pixels.getextrema()
        if any(highest - lowest >= 255 * bit_depth.FLAT_FRACTION for lowest, highest in ranges[:3]):
            return True
    return False
