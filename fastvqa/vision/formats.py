"""Tells a file's format from its first bytes, since its suffix may be wrong or missing."""

import re
import zlib
from contextlib import suppress

HEADER_BYTES = 1024  # enough for every function here

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's
# After a preamble of 128 bytes, or without one. A bare data set starts with a tag of the group 0002 or 0008.
_DICOM = re.compile(rb"(?:.{128})?DICM|[\x02\x08]\0.\0", re.DOTALL)
_GZIP_START = b"\x1f\x8b"
_SAVE_A_SLICE = "save the slice that is meant as PNG or TIFF"
# The formats that are not read: how each begins, its name, and the cure. HEIC is among them because the wheels of
# pillow-heif hold code under the GPL, and pi-heif, which had none, is discontinued.
_UNREAD_FORMATS = (
    (rb".{4}ftyp(?:.{4}){0,6}he[iv][cxms]", "HEIC", "convert it to JPEG, as libheif's `heif-convert` does"),
    (rb".{344}n[+i]1\0|.{4}n[+i]2\0", "NIfTI", f"{_SAVE_A_SLICE}, as nibabel and tifffile can"),
    (rb"NRRD000", "NRRD", _SAVE_A_SLICE),
    (rb"ObjectType *= *Image", "MetaImage", _SAVE_A_SLICE),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "JPEG XL", "convert it to PNG or JPEG"),
    (rb"v/1\x01", "OpenEXR", "convert it to TIFF"),
    (rb"8BPS", "Photoshop's PSD", "export it as PNG"),
    (rb"%PDF-", "PDF", "save the page that is meant as PNG"),
    (rb"\s*(?:<[?!].*)?<svg\b", "SVG", "export it as PNG"),
    (rb".{4}ftyp(?:isom|mp4|qt)|RIFF.{4}AVI |\x1aE\xdf\xa3", "video", "save the frame that is meant as PNG or JPEG"),
)


def is_tiff(header: bytes) -> bool:
    """Return whether a file that begins with these bytes is TIFF."""
    return header.startswith(_TIFF_STARTS)


def is_dicom(header: bytes) -> bool:
    """Return whether a file that begins with these bytes is DICOM."""
    return bool(_DICOM.match(header))


def why_unread(header: bytes) -> str:
    """Return the cause and any cure, for a file that begins with these bytes and that no reader has taken."""
    content = header
    if header.startswith(_GZIP_START):
        with suppress(zlib.error):
            content = zlib.decompressobj(wbits=31).decompress(header, HEADER_BYTES)
    for start, name, cure in _UNREAD_FORMATS:
        if re.match(start, content, re.DOTALL):
            return f"it is {name}, which fastvqa does not read; {cure}"
    if header.startswith(_GZIP_START):
        return "it is compressed with gzip; unpack it"
    return "it is damaged, or not in a format that fastvqa reads"
