"""Reads TIFF with tifffile, which knows how its pages, bands and types of number are laid out.

Pillow would take the first page of a stack, and garble many scientific files. It is left YCbCr, Lab and fewer than 8
bits, which only it renders, and ordinary images in JPEG or LZW. tifffile is imported only for a TIFF file.
"""

import logging
import operator
import re
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fastvqa.vision import bit_depth, limits

NO_DATA_TAG = 42113  # GDAL's
WHITE_IS_ZERO = 0  # this and the next four are values of PhotometricInterpretation
_BLACK_IS_ZERO = 1
_RGB = 2
_PALETTE = 3
_CMYK = 5
_PREMULTIPLIED_ALPHA = 1  # this and the next are values of ExtraSamples
_ALPHA = 2
_LZW = 5  # this and the next are values of Compression
_JPEG_COMPRESSIONS = (6, 7)
_MIN_OPAQUE_FRACTION = 0.05  # of the visible pixels, for a fourth band to be opacity
# Files of these kinds can name other files, which tifffile would open. They are read as plain TIFF.
_NO_OTHER_FILES = {"is_ome": False, "is_mmstack": False, "is_ndtiff": False}

# tifffile warns of each odd tag, and without a handler Python would print that for every file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(file: IO[bytes], white: str) -> Image.Image | None:
    """Return a TIFF file's one image in 8 bits, with its orientation as EXIF. None means that Pillow is to render it.

    Args:
        file: The file, at its start.
        white: The rule of `fastvqa.vision.bit_depth`.

    Raises:
        ValueError: If the file holds several images, or one that is too large.
    """
    import tifffile

    # tifffile takes the file's name for a path, and that of a temporary file is a number.
    with tifffile.TiffFile(tifffile.FileHandle(file, name="image.tif"), **_NO_OTHER_FILES) as tiff:
        series = _only_series(tiff)
        page = series.keyframe
        bands = _planes(series) * page.samplesperpixel
        limits.check_size(page.imagewidth, page.imagelength, bands * series.dtype.itemsize)
        limits.check_size(page.tilewidth, page.tilelength * page.tiledepth, bands * series.dtype.itemsize)
        if _is_truncated(tiff, page):
            raise ValueError("this TIFF file is truncated")
        if series.dtype.kind == "c":
            raise ValueError("it is a TIFF file of complex numbers; save their magnitudes")
        if _is_for_pillow(page, bands):
            return None if page.offset == tiff.pages.first.offset else _later_page(file, page)
        values = series.asarray(maxworkers=1)  # the callers decode an image on each core already
        if page.axes.endswith("S"):
            values = values.reshape(page.imagelength, page.imagewidth, bands)
        else:
            values = np.moveaxis(values.reshape(bands, page.imagelength, page.imagewidth), 0, -1)
        image = _render(values, page, white)
        image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
        return image


def _later_page(file: IO[bytes], page: Any) -> Image.Image:
    """Return Pillow's rendering of a page that follows a thumbnail, which Pillow would otherwise take."""
    if page.is_subifd:  # which Pillow cannot turn to
        raise ValueError("it is laid out as a camera's raw file, such as DNG or NEF; export it as JPEG or PNG")
    image = Image.open(file, formats=["TIFF"])
    image.seek(page.index)
    return image


def _planes(series: Any) -> int:
    """Return how many planes of pixels a series has, whether they are pages or the slices of one page."""
    page = series.keyframe
    return int(series.size // (page.imagewidth * page.imagelength * page.samplesperpixel))


def _only_series(tiff: Any) -> Any:
    """Return the series of pages that holds the image. It has several planes only if they are the image's channels."""
    if not tiff.series or not tiff.series[0].size:
        raise ValueError("this TIFF file is damaged, or holds no image")
    main = max(tiff.series, key=lambda series: series.keyframe.imagewidth)
    others = [
        series for series in tiff.series if series is not main and not _is_preview(series.keyframe, main.keyframe)
    ]
    images = sum(map(_planes, others))
    images += 1 if _planes(main) == _declared_channels(main) else _planes(main)
    limits.check_single(images, "pages or slices")
    return main


def _is_truncated(tiff: Any, page: Any) -> bool:
    """Return whether a page's pixels, or further pages, lie past the file's end. tifffile would only log that."""
    file = tiff.filehandle
    if max(map(operator.add, page.dataoffsets, page.databytecounts)) > file.size:
        return True
    file.seek(tiff.pages.next_page_offset or file.size)  # where the last page that was found points to the next
    return any(file.read(tiff.tiff.offsetsize))


def _is_preview(page: Any, main: Any) -> bool:
    """Return whether a page only goes with the main one: it is a mask, a thumbnail or a level of a pyramid."""
    reduction = main.imagewidth / max(page.imagewidth, 1)
    is_smaller_copy = reduction > 1.9 and abs(main.imagelength / reduction - page.imagelength) < 2
    return bool(page.is_reduced or page.is_mask or is_smaller_copy)


def _declared_channels(series: Any) -> int:
    """Return how many of a series' pages are channels of one image, by the metadata of ImageJ, OME and the like."""
    page = series.keyframe
    if page.samplesperpixel > 1:
        return 1
    in_ome = re.search(r"""<(?:\w+:)?Pixels\s[^>]*\bSizeC=["'](\d+)""", page.description)
    if in_ome:
        return int(in_ome[1])
    return int(series.shape[series.axes.index("C")]) if "C" in series.axes else 1


def _is_for_pillow(page: Any, bands: int) -> bool:
    """Return whether a page's colours need Pillow's rendering, or it is an ordinary one that Pillow decodes faster."""
    if page.photometric == _PALETTE:
        return bool(bands > 1 or page.bitspersample < 8)
    if page.photometric not in (WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK) or page.bitspersample < 8:
        return True
    if page.compression in _JPEG_COMPRESSIONS and page.photometric in (_RGB, _CMYK):
        return True
    is_ordinary = page.dtype == np.uint8 and (page.photometric, bands) in ((_BLACK_IS_ZERO, 1), (_RGB, 3))
    return bool(is_ordinary and page.compression == _LZW and page.index == 0 and not page.is_subifd)


class _Samples(NamedTuple):
    """A page's samples, by what they mean."""

    colours: NDArray[Any]  # [H, W, 1 to 3]
    alpha: NDArray[Any] | None = None  # [H, W]
    is_premultiplied: bool = False


def _split_alpha(values: NDArray[Any], extra_samples: tuple[int, ...]) -> _Samples:
    """Return the first three bands of [H, W, bands] as the colours, and any band that is marked as opacity."""
    for band, kind in enumerate(extra_samples, values.shape[2] - len(extra_samples)):
        if band > 0 and kind in (_PREMULTIPLIED_ALPHA, _ALPHA):
            return _Samples(values[..., : min(band, 3)], values[..., band], kind == _PREMULTIPLIED_ALPHA)
    return _Samples(values[..., :3])


def _render(values: NDArray[Any], page: Any, white: str) -> Image.Image:
    """Return the image that a page's samples [H, W, bands] show."""
    if page.photometric == _PALETTE:
        return _from_palette(values[..., 0], page.colormap)
    size = (page.imagewidth, page.imagelength)
    is_colour = page.photometric in (_RGB, _CMYK)
    keeps_upper_bits = page.photometric == _CMYK or (is_colour and white != bit_depth.STRETCHED)
    if keeps_upper_bits and page.bitspersample == 16 and values.dtype.kind == "u":
        values = (values >> 8).astype(np.uint8)
    if page.photometric == _CMYK:
        if values.dtype != np.uint8:
            raise ValueError(f"it is CMYK in {values.dtype}; save it as RGB")
        return Image.frombytes("CMYK", size, values[..., :4].tobytes())

    is_bare_rgba = is_colour and values.shape[2] == 4 and not page.extrasamples
    colours, alpha, is_premultiplied = _split_alpha(values, (_ALPHA,) if is_bare_rgba else page.extrasamples)
    colours = _colours_in_eight_bits(colours, page, white)
    if alpha is None:
        return Image.fromarray(colours)
    alpha = bit_depth.to_eight_bits(alpha, "power of two") if alpha.dtype != np.uint8 else alpha
    if white == bit_depth.STRETCHED and colours.ndim == 3 and not is_premultiplied and not _is_opacity(alpha):
        return Image.fromarray(colours)
    image = Image.fromarray(np.dstack([colours, alpha]))
    if is_premultiplied:
        return Image.frombytes(image.mode.replace("A", "a"), size, image.tobytes()).convert(image.mode)
    return image


def _from_palette(indices: NDArray[Any], palette: NDArray[Any]) -> Image.Image:
    """Return the colours of indices [H, W] into a palette [3, entries]."""
    if palette.max() > 255:  # as the standard asks; some files put 8 bits into its words of 16
        palette = palette >> 8
    return Image.fromarray(palette.T.astype(np.uint8)[indices])


def _colours_in_eight_bits(colours: NDArray[Any], page: Any, white: str) -> NDArray[np.uint8]:
    """Return one band as grey [H, W], and two or three as RGB [H, W, 3]."""
    zero_is_white = page.tags.valueof("PhotometricInterpretation") == WHITE_IS_ZERO
    if colours.dtype != np.uint8:
        colours = bit_depth.raster_to_eight_bits(colours, white, page.tags.valueof(NO_DATA_TAG), zero_is_white)
    elif zero_is_white:
        colours = 255 - colours
    if colours.shape[2] == 2:
        return np.dstack([colours, np.zeros_like(colours[..., 0])])
    return colours[..., 0] if colours.shape[2] == 1 else colours


def _is_opacity(band: NDArray[np.uint8]) -> bool:
    """Return whether a fourth band is the opacity that it is marked as. GDAL and tifffile mark infrared so, too."""
    return bool(np.count_nonzero(band == 255) > _MIN_OPAQUE_FRACTION * np.count_nonzero(band))
