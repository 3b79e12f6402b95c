"""Scales images of more than 8 bits down to the 8 that models take.

Pillow would clip such values at 255. Scans often use only 10 or 12 of their 16 bits, so the image itself must say which
value is white. The argument `white` names the rule, which is stored with the features as `EncoderConfig.white`:

- "stretched", the rule for new data: as "tagged", but an image that would be left with few levels is stretched from
  black to white, and colour is scaled as grey is. The other readers, too, save an image from coming out flat only under
  this rule, so that an older run goes on seeing images as it was trained to.
- "tagged", in older runs: the brightest pixel is white. A TIFF file's tags are followed where they name a value that
  means "no data", or say that zero is white. A colour file of 16 bits keeps its upper 8.
- "brightest", in yet older runs: the same, without looking at tags.
- "power of two", in the oldest runs: white is the largest value of the fewest bits that hold the brightest pixel.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

STRETCHED = "stretched"
FLAT_FRACTION = 1 / 16  # an image that spans less of the way from black to white than this is flat
_OFFSET_FRACTION = 1 / 4  # values that span less of the way from zero to their brightest than this have an offset
_FLOAT_EXTREME = 1e38  # past this, a float is the least or greatest of its type, which GIS tools write for "no data"
_RULES_WITH_TAGS = (STRETCHED, "tagged")


def to_eight_bits(values: NDArray[Any], white: str, has_alpha: bool = False) -> NDArray[np.uint8]:
    """Scale pixels [H, W] or [H, W, channels] to 0..255. If any value is negative, the lowest becomes black.

    Args:
        values: The pixels. All colours get the same scale, which keeps their balance.
        white: The rule.
        has_alpha: Whether the last channel is opacity, which says nothing about the colours' range.

    Raises:
        ValueError: If a value is NaN or infinite.
    """
    if has_alpha and white == STRETCHED:
        return np.dstack([to_eight_bits(values[..., :-1], white), to_eight_bits(values[..., -1], "power of two")])
    darkest = np.float32(values.min())
    brightest = np.float32(values.max())
    if not (np.isfinite(darkest) and np.isfinite(brightest)):
        raise ValueError("it holds NaN or infinity")
    scaled = values.astype(np.float32)
    if darkest < 0:
        scaled -= darkest
        brightest -= darkest
    black, level = _black_and_white(max(float(darkest), 0), float(brightest), values.dtype.kind == "f", white)
    if black:
        scaled -= black
    scaled *= 255 / (level - black)
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _black_and_white(darkest: float, brightest: float, is_float: bool, white: str) -> tuple[float, float]:
    """Return the values that become 0 and 255.

    Floats up to 1 and integers up to 255 are an ordinary image in another type, and so a dark one stays dark.
    """
    ordinary_white = 1 if is_float else 255
    if white == "power of two" and brightest > ordinary_white:
        return 0, 2 ** max(8, int(brightest).bit_length()) - 1
    level = max(brightest, ordinary_white)
    if white != STRETCHED or darkest == brightest:
        return 0, level
    # The stretch sets in gradually, so that two images on either side of the threshold look alike.
    threshold = _OFFSET_FRACTION if brightest > ordinary_white else FLAT_FRACTION
    stretch = float(np.interp((brightest - darkest) / level, [0.8 * threshold, threshold], [1, 0]))
    return stretch * darkest, stretch * brightest + (1 - stretch) * level


def raster_to_eight_bits(
    values: NDArray[Any], white: str, no_data: str | None = None, zero_is_white: bool = False
) -> NDArray[np.uint8]:
    """Do `to_eight_bits` for pixels from a file. Those that hold no data become black, and do not affect the scale.

    Args:
        values: The pixels, without opacity.
        white: The rule. The two oldest ignore the next arguments, and refuse NaN.
        no_data: The text of GDAL's tag for the value that means "no data". NaN and infinity always mean that.
        zero_is_white: Whether the file says so.

    Raises:
        ValueError: If all pixels are NaN or infinite.
    """
    if white not in _RULES_WITH_TAGS:
        return to_eight_bits(values, white)
    has_data = np.isfinite(values)
    if not has_data.any():
        raise ValueError("it holds only NaN or infinity")
    if white == STRETCHED and values.dtype.kind == "f":
        has_data &= np.abs(values) < np.float32(_FLOAT_EXTREME)
    if no_data is not None:
        with suppress(ValueError), np.errstate(over="ignore"):  # the tag may not be a number
            has_data &= values.astype(np.float32) != np.float32(no_data)

    if has_data.all():
        pixels = to_eight_bits(values, white)
        return 255 - pixels if zero_is_white else pixels
    pixels = np.zeros(values.shape, np.uint8)
    if has_data.any():
        pixels[has_data] = raster_to_eight_bits(values[has_data], white, zero_is_white=zero_is_white)
    return pixels
