"""Image files as RGB pictures, the right way up."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fastvqa.utils.errors import InputError

MAX_PIXELS = 170_000_000  # just below the size at which Pillow itself refuses
# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")


def open_image(path: Path) -> Image.Image:
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])
        with opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise ValueError(f"{opened.width} × {opened.height} is past the limit of {MAX_PIXELS:,} pixels")
            return _as_rgb(ImageOps.exif_transpose(opened))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255. Scans often use 10 or 12 of their 16 bits, so white is the next power of two.
        values = np.asarray(image, dtype=np.float32)
        if not np.isfinite(values).all():
            raise ValueError("it holds NaN or infinity")
        values = values - min(values.min(), 0)
        unit = image.mode == "F" and values.max() <= 1
        white = 1 if unit else 2 ** max(8, int(values.max()).bit_length()) - 1
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
