"""Reads all the bits of colour PNG, JPEG 2000 and PPM files that have more than 8.

Pillow would scale them to 8 by their declared depth, which leaves a scan that uses 12 bits of 16 nearly black. In
JPEG 2000 it also wraps the brightest values round to black. imagecodecs is imported only for such a file.
"""

import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastvqa.vision import bit_depth

_COLOUR_MODES = ("RGB", "RGBA", "LA")
_PNG_DEPTH_OFFSET = 24
# The start of JPEG 2000's code stream, up to the byte that has its first channel's sign, and its depth less one.
_JPEG2000_DEPTH = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)


def is_deep(file: IO[bytes], opened: Image.Image) -> bool:
    """Return whether a file whose header Pillow has `opened` holds colour of more than 8 bits."""
    if opened.mode not in _COLOUR_MODES:
        return False
    if opened.format == "PNG":
        file.seek(_PNG_DEPTH_OFFSET)
        return file.read(1)[0] > 8
    if opened.format == "JPEG2000":
        file.seek(0)
        depth = _JPEG2000_DEPTH.search(file.read())
        return depth is not None and (depth[1][0] & 0x7F) + 1 > 8
    if opened.format == "PPM":
        decoder, _, _, arguments = _ppm_layout(opened)
        return bool(decoder == "ppm" and arguments[-1] > 255)  # the last argument is the declared white
    return False


def read(file: IO[bytes], opened: Image.Image, white: str) -> Image.Image:
    """Decode a file that `is_deep`, and scale it to 8 bits by the rule `white`."""
    values = _values(file, opened)
    image = Image.fromarray(bit_depth.to_eight_bits(values, white, has_alpha=values.shape[2] in (2, 4)))
    image.info = {key: value for key, value in opened.info.items() if key != "transparency"}  # for the orientation
    return image


def _values(file: IO[bytes], opened: Image.Image) -> NDArray[Any]:
    """Return the file's pixels [H, W, channels] as it stores them."""
    file.seek(0)
    content = file.read()
    if opened.format == "PPM":
        _, _, offset, _ = _ppm_layout(opened)
        values = np.frombuffer(content, ">u2", count=opened.height * opened.width * 3, offset=offset)
        return values.reshape(opened.height, opened.width, 3)

    import imagecodecs

    if opened.format == "JPEG2000":
        return np.asarray(imagecodecs.jpeg2k_decode(content))
    if b"eXIf" in content:
        opened.load()  # since Pillow finds EXIF that follows a PNG's pixels only by decoding them
    return np.asarray(imagecodecs.png_decode(content))


def _ppm_layout(opened: Any) -> Any:
    """Return what Pillow found in a PPM's header: its decoder, its extent, its pixels' offset, and arguments."""
    return opened.tile[0]
