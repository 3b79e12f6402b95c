"""Synthetic image files as scanners, microscopes, satellites and editors write them. Each holds a ramp.

`READ` has a function that makes each file's bytes, and the pixels that it shows. `REFUSED` has the message's words.
"""

import gzip
import io
import struct

import numpy as np
import pytest
from PIL import Image

from tests.support.images import dicom, saved

GREY = np.tile(np.linspace(0, 255, 32).round().astype(np.uint8), (32, 1))
COLOUR = np.dstack([GREY, GREY.T, np.where(GREY < 128, 30, 200).astype(np.uint8)])
PLANES = np.moveaxis(COLOUR, 2, 0)
WHITE = np.full_like(COLOUR, 255)
INFRARED = np.dstack([COLOUR, np.full_like(GREY, 40)])
TWELVE_BITS = GREY.astype(np.uint16) * 16
HALF_CLEAR = np.dstack([COLOUR, np.where(GREY < 128, 0, 255).astype(np.uint8)])
ON_WHITE = np.where(HALF_CLEAR[..., 3:], COLOUR, WHITE)
PADDED = np.where(GREY.T < 64, 60_000 + GREY.astype(np.uint16), TWELVE_BITS)  # its top rows are padding


def deep(values, scale, dtype=np.uint16, offset=0):
    return (values.astype(float) * scale + offset).astype(dtype)


def tiff(*pages, file=None, **options):
    """Each page is an array, or an array with options of its own."""
    if "compression" in options:
        pytest.importorskip("imagecodecs")
    content = io.BytesIO()
    with pytest.importorskip("tifffile").TiffWriter(content, **file or {}) as writer:
        for page in pages:
            values, own = page if isinstance(page, tuple) else (page, {})
            writer.write(values, **options | own)
    return content.getvalue()


def png(values):
    return bytes(pytest.importorskip("imagecodecs").png_encode(values))


def jpeg2000(values, **options):
    return bytes(pytest.importorskip("imagecodecs").jpeg2k_encode(values, level=0, **options))


def frames(kind, *arrays):
    return saved(arrays[0], kind, save_all=True, append_images=[*map(Image.fromarray, arrays[1:])]).getvalue()


def scan(values=TWELVE_BITS, photometric="MONOCHROME2", **tags):
    return dicom(values, photometric, **tags).getvalue()


def bare_scan(implicit):
    """A data set with neither a preamble nor a transfer syntax."""
    pydicom = pytest.importorskip("pydicom")
    content = io.BytesIO()
    pydicom.Dataset(pydicom.dcmread(io.BytesIO(scan(PatientID="p7")))).save_as(content, implicit_vr=implicit)
    return content.getvalue()


def palette_scan(indices, table, bits):
    tags = {}
    for colour in ("Red", "Green", "Blue"):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [len(table), 0, bits]
        tags[f"{colour}PaletteColorLookupTableData"] = table.tobytes()
    return scan(indices, "PALETTE COLOR", **tags)


def table_scan(table, bits):
    item = pytest.importorskip("pydicom").Dataset()
    item.LUTDescriptor = [len(table), 0, bits]
    item.add_new("LUTData", "OW", table.tobytes())
    return scan(VOILUTSequence=[item])


def padded_scan():
    return scan(PADDED, PixelPaddingValue=60_255, PixelPaddingRangeLimit=60_000)


def nifti():
    return struct.pack("<i", 348).ljust(344, b"\0") + b"n+1\0" + bytes(4) + GREY.tobytes()


BANDS = {"photometric": "minisblack", "planarconfig": "contig"}
BIG_ENDIAN = {"file": {"byteorder": ">"}, "compression": "zlib"}
CHANNELS = {"metadata": {"axes": "CYX"}, "photometric": "minisblack"}
LEVELS = np.arange(4096) // 16
THUMBNAIL = WHITE[:5, :9], {"subfiletype": 1}

READ = {
    # Bands are colour, and previews are no pages.
    "bands.tif": (lambda: tiff(deep(PLANES, 257), photometric="minisblack", planarconfig="separate"), COLOUR),
    "channels_first.tif": (lambda: tiff(PLANES, file={"imagej": True}, **CHANNELS), COLOUR),
    "channels.ome.tif": (lambda: tiff(PLANES, file={"ome": True}, **CHANNELS), COLOUR),
    "two_bands.tif": (lambda: tiff(COLOUR[..., :2], **BANDS), COLOUR * np.uint8([1, 1, 0])),
    "bands3_minisblack.tif": (lambda: tiff(COLOUR, **BANDS), COLOUR),
    "nir_minisblack.tif": (lambda: tiff(INFRARED, **BANDS), COLOUR),
    "thirteen_bands.tif": (lambda: tiff(deep(np.dstack([COLOUR, *[GREY] * 10]), 40), **BANDS), COLOUR),
    "pyramid.tif": (lambda: tiff(COLOUR, COLOUR[::2, ::2], COLOUR[::4, ::4], metadata=None), COLOUR),
    "sub_pyramid.tif": (lambda: tiff((COLOUR, {"subifds": 1}), (COLOUR[::2, ::2], {"subfiletype": 1})), COLOUR),
    "thumbnail_first.tif": (lambda: tiff(THUMBNAIL, COLOUR), COLOUR),
    # Every type of number, byte order, layout and compression.
    "f32_be_zip.tif": (lambda: tiff(deep(GREY, 1, np.float32), **BIG_ENDIAN), GREY),
    "i16_be_zip.tif": (lambda: tiff(deep(GREY, 8, np.int16, -1000), **BIG_ENDIAN), GREY),
    "i8.tif": (lambda: tiff(deep(GREY, 1, np.int8, -128)), GREY),
    "u16_planar_rgb.tif": (lambda: tiff(deep(PLANES, 257), photometric="rgb", planarconfig="separate"), COLOUR),
    "u32.tif": (lambda: tiff(deep(GREY, 2**24, np.uint32)), GREY),
    "f16.tif": (lambda: tiff(deep(GREY, 1 / 255, np.float16)), GREY),
    "f32_rgb.tif": (lambda: tiff(deep(COLOUR, 1 / 255, np.float32), photometric="rgb"), COLOUR),
    "f64.tif": (lambda: tiff(GREY / 255), GREY),
    "tiled_lzw_bigtiff.tif": (lambda: tiff(COLOUR, file={"bigtiff": True}, tile=(16, 16), compression="lzw"), COLOUR),
    "predicted_floats.tif": (lambda: tiff(deep(GREY, 9, np.float32), compression="zstd", predictor=True), GREY),
    "planar_lzw.tif": (lambda: tiff(PLANES, photometric="rgb", planarconfig="separate", compression="lzw"), COLOUR),
    "lzw_after_thumbnail.tif": (lambda: tiff(THUMBNAIL, COLOUR, compression="lzw"), COLOUR),
    "palette.tif": (lambda: tiff(255 - GREY, colormap=deep(np.tile(np.arange(256)[::-1], (3, 1)), 257)), GREY),
    "palette_of_8_bits.tif": (lambda: tiff(GREY, colormap=deep(np.tile(np.arange(256), (3, 1)), 1)), GREY),
    "long_palette.tif": (lambda: tiff(TWELVE_BITS, colormap=deep(np.tile(LEVELS, (3, 16)), 257)), GREY),
    "bilevel_after_thumbnail.tif": (lambda: tiff(THUMBNAIL, GREY < 128), (GREY > 127) * 255),
    "bilevel.tif": (lambda: saved(GREY > 127, "TIFF", compression="group4").getvalue(), (GREY > 127) * 255),
    "cmyk.tif": (lambda: tiff(np.dstack([255 - COLOUR, 0 * GREY]), photometric="separated"), COLOUR),
    "half_clear.tif": (lambda: tiff(HALF_CLEAR), ON_WHITE),
    # What was squeezed into a few levels.
    "alpha0.png": (lambda: png(np.dstack([COLOUR, 0 * GREY])), COLOUR),
    "white_ink.png": (lambda: png(np.dstack([WHITE, GREY])), GREY),
    "ct_offset.png": (lambda: png(deep(GREY, 8, offset=31_768)), GREY),
    "la16.png": (lambda: png(np.dstack([TWELVE_BITS, np.full_like(TWELVE_BITS, 65_535)])), GREY),
    "rgb_12_bits.png": (lambda: png(deep(COLOUR, 16)), COLOUR),
    "rgba_12_bits.png": (lambda: png(deep(HALF_CLEAR, np.array([16, 16, 16, 257]))), ON_WHITE),
    "rgb_12_bits.tif": (lambda: tiff(deep(COLOUR, 16)), COLOUR),
    "rgb_12_bits.jp2": (lambda: jpeg2000(deep(COLOUR, 16)), COLOUR),
    "rgb_declared_12_bits.jp2": (lambda: jpeg2000(deep(COLOUR, 16), bitspersample=12), COLOUR),
    "rgb_16_bits.j2k": (lambda: jpeg2000(deep(COLOUR, 257), codecformat="j2k"), COLOUR),
    "rgb_12_bits.ppm": (lambda: b"P6 32 32\n# scan\n65535\n" + deep(COLOUR, 16, ">u2").tobytes(), COLOUR),
    "untagged_no_data.tif": (
        lambda: tiff(np.where(GREY.T < 64, np.finfo(np.float32).min, deep(GREY, 1, np.float32))),
        np.where(GREY.T < 64, 0, GREY),
    ),
    "f32_small.tif": (lambda: tiff(deep(GREY, 1e-5, np.float32)), GREY),
    "kelvin.tif": (lambda: tiff(deep(GREY, 0.1, np.float32, 280)), GREY),
    "nir_alpha.tif": (lambda: tiff(INFRARED), COLOUR),
    "window_misses.dcm": (lambda: scan(TWELVE_BITS + 1000, WindowCenter=128, WindowWidth=256), GREY),
    "rgb_12_bits.dcm": (lambda: scan(deep(COLOUR, 16), "RGB"), COLOUR),
    # DICOM as it is written.
    "no_preamble.dcm": (lambda: scan()[128:], GREY),
    "only_meta.dcm": (lambda: scan()[132:], GREY),
    "bare_implicit.dcm": (lambda: bare_scan(implicit=True), GREY),
    "bare_explicit.dcm": (lambda: bare_scan(implicit=False), GREY),
    "empty_rescale.dcm": (lambda: scan(RescaleSlope=None, RescaleIntercept=None, NumberOfFrames=None), GREY),
    "empty_function.dcm": (lambda: scan(WindowCenter=2040.5, WindowWidth=4081, VOILUTFunction=None), GREY),
    "pet_small_window.dcm": (
        lambda: scan(RescaleSlope=1e-4, RescaleIntercept=0, WindowCenter=0.204, WindowWidth=0.408),
        GREY,
    ),
    "pet_window_of_2.dcm": (
        lambda: scan(RescaleSlope=5e-4, RescaleIntercept=0, WindowCenter=1.02, WindowWidth=2.04),
        GREY,
    ),
    "palette_in_words.dcm": (lambda: palette_scan(GREY, np.arange(256, dtype=np.uint16), 16), GREY),
    "palette_of_8_in_words.dcm": (lambda: palette_scan(GREY, np.arange(256, dtype=np.uint16), 8), GREY),
    "long_palette.dcm": (lambda: palette_scan(TWELVE_BITS, LEVELS.astype(np.uint8), 8), GREY),
    "table_of_bytes.dcm": (lambda: table_scan(LEVELS.astype(np.uint8), 8), GREY),
    "table_of_8_in_words.dcm": (lambda: table_scan(LEVELS.astype(np.uint16), 8), GREY),
    "padding_range.dcm": (padded_scan, np.where(GREY.T < 64, 0, GREY)),
    # What Pillow reads rightly.
    "half_clear.png": (lambda: saved(HALF_CLEAR, "PNG").getvalue(), ON_WHITE),
    "dark.jp2": (lambda: jpeg2000(COLOUR // 32), COLOUR // 32),
    "dark.ppm": (lambda: saved(COLOUR // 32, "PPM").getvalue(), COLOUR // 32),
    "one_frame.gif": (lambda: frames("GIF", GREY), GREY),
    "stereo.mpo": (lambda: frames("MPO", COLOUR, WHITE), np.asarray(Image.open(saved(COLOUR, "JPEG")))),
}

REFUSED = {
    "anim.gif": (lambda: frames("GIF", WHITE, COLOUR), "has 2 frames; save the one"),
    "anim.webp": (lambda: frames("WEBP", WHITE, COLOUR), "has 2 frames"),
    "anim.png": (lambda: frames("PNG", WHITE, COLOUR), "has 2 frames"),
    "pages.tif": (lambda: frames("TIFF", WHITE, COLOUR, COLOUR), "has 3 pages or slices; save the one"),
    "unlike_pages.tif": (lambda: tiff(COLOUR, GREY[:20, :30], metadata=None), "has 2 pages"),
    "stack.tif": (lambda: tiff(np.stack([TWELVE_BITS] * 5)), "has 5 pages or slices"),
    "three_slices.tif": (lambda: tiff(PLANES, file={"imagej": True}, metadata={"axes": "ZYX"}), "has 3 pages"),
    "one_page_stack.tif": (lambda: tiff(np.stack([GREY] * 5), truncate=True), "has 5 pages or slices"),
    "volume.tif": (lambda: tiff(np.stack([GREY] * 5), volumetric=True), "has 5 pages or slices"),
    "channels_in_time.tif": (lambda: tiff(np.stack([PLANES] * 2), file={"imagej": True}), "has 6 pages"),
    "cut.tif": (lambda: tiff(COLOUR, compression="lzw", rowsperstrip=4)[:-200], "TIFF file is truncated"),
    "cut_stack.tif": (lambda: tiff(PLANES, file={"imagej": True})[:2000], "TIFF file is truncated"),
    "raw.dng": (
        lambda: tiff((WHITE[:8, :8], {"subfiletype": 1, "subifds": 1}), (TWELVE_BITS, {"photometric": "cfa"})),
        "a camera's raw file, .*export it",
    ),
    "complex.tif": (lambda: tiff(GREY.astype(np.complex64)), "complex numbers; save their magnitudes"),
    "no_columns.dcm": (lambda: scan(Columns=None), "DICOM file has no Columns"),
    "undeclared_frames.dcm": (lambda: scan(np.stack([GREY] * 2), NumberOfFrames=None), "has 2 frames"),
    "phone.heic": (lambda: b"\0\0\0\x1cftypheic\0\0\0\0mif1heicmiaf" + bytes(64), "is HEIC, .*convert it to JPEG"),
    "camera.hif": (lambda: b"\0\0\0\x18ftypmif1\0\0\0\0mif1heix" + bytes(64), "is HEIC"),
    "slice.nii": (nifti, "is NIfTI, .*save the slice"),
    "slice.nii.gz": (lambda: gzip.compress(nifti()), "is NIfTI, .*save the slice"),
    "scan.dcm.gz": (lambda: gzip.compress(scan()), "gzip; unpack it"),
    "volume.nrrd": (lambda: b"NRRD0004\ntype: uint8\n", "is NRRD"),
    "page.pdf": (lambda: saved(GREY, "PDF").getvalue(), "is PDF, .*save the page"),
    "chart.svg": (lambda: b'<?xml version="1.0"?>\n<svg width="9"/>', "is SVG"),
    "clip.mp4": (lambda: b"\0\0\0\x18ftypisom\0\0\2\0isommp41" + bytes(64), "is video"),
}
