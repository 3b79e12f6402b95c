"""Scales images of more than 8 bits down to the 8 that models take.

Pillow would clip such values at 255. Scans often use only 10 or 12 of their 16 bits, so the image itself must say which
value is white. The argument `white` names the rule, which is stored with the features as `EncoderConfig.white`:

- "tagged", the rule for new data: the brightest pixel is white. A TIFF file's tags are followed where they name a value
  that means "no data", or say that zero is white.
- "brightest", in older runs: the same, without looking at tags.
- "power of two", in the oldest runs: white is the largest value of the fewest bits that hold the brightest pixel.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

_GDAL_NO_DATA_TAG = 42113
_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation


def is_deep_grey(image: Image.Image) -> bool:
    """Return whether Pillow holds an image as grey integers of more than 8 bits, or as floats."""
    return image.mode.startswith(("I", "F"))


def array_to_eight_bits(array: NDArray[Any], white: str) -> NDArray[np.uint8]:
    """Scale an array of pixels to 0..255. If any value is negative, the lowest becomes black.

    Raises:
        ValueError: If the array holds NaN or infinity.
    """
    values = array.astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    values -= min(values.min(), 0)
    level = _white_level(float(values.max()), is_float=array.dtype.kind == "f", white=white)
    return (values * (255 / level)).round().clip(0, 255).astype(np.uint8)


def _white_level(brightest: float, is_float: bool, white: str) -> float:
    """Return the value that becomes 255. A dark image stays dark: it is at least 1 for floats, and 255 for integers."""
    if white == "power of two":
        if is_float and brightest <= 1:
            return 1
        bits = max(8, int(brightest).bit_length())
        return float(2**bits - 1)
    lowest_level = 1 if is_float else 255
    return max(brightest, lowest_level)


def grey_to_eight_bits(image: Image.Image, white: str) -> Image.Image:
    """Scale an image for which `is_deep_grey` holds down to 8 bits.

    Under the rule "tagged", a pixel that holds no data becomes black, and does not affect the scale.

    Raises:
        ValueError: If all pixels are NaN or infinite or, under the older rules, if any is.
    """
    values = np.asarray(image)
    if white != "tagged":
        return Image.fromarray(array_to_eight_bits(values, white))

    tags = getattr(image, "tag_v2", {})  # only a TIFF has them
    has_data = np.isfinite(values)
    if not has_data.any():
        raise ValueError("it holds only NaN or infinity")
    with suppress(KeyError, ValueError), np.errstate(over="ignore"):  # the tag may be missing, or not be a number
        has_data &= values.astype(np.float32) != np.float32(tags[_GDAL_NO_DATA_TAG])
    grey = array_to_eight_bits(np.where(has_data, values, 0), white)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:  # Pillow follows this only up to 8 bits
        grey = 255 - grey
    return Image.fromarray(np.where(has_data, grey, 0))
