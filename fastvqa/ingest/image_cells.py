"""Reads the image of a user's record, which may be a name or the image itself.

An image that is stored in the file of questions, as bytes or in base64, is called embedded. It is known by its content
hash, because its name may be missing or may be shared with other images.
"""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvqa.data.hashes import content_hash
from fastvqa.ingest.cells import as_text
from fastvqa.ingest.reading import BadRowError

# How files begin in base64: JPEG, PNG, GIF, WebP, TIFF (twice), BMP, AVIF or HEIC, JPEG 2000, and DICOM.
_FILE_STARTS = r"/9j/|iVBORw0KGgo|R0lGOD|UklGR|SUk[qr]|TU0AK|Qk|AAAA.GZ0eX|AAAADGpQ|A{76}"
_BASE64_START = re.compile(rf"data:[\w/+.-]*;base64,|(?={_FILE_STARTS})")  # a data URL's start, or a file's
_MIN_BASE64_LENGTH = 50  # shorter text is always a name
_IMAGE_RECORD_KEYS = ("bytes", "path", "file_name", "url")  # as in Hugging Face's {"bytes": ..., "path": ...}
_DESCRIPTION = "the image's name"  # for error messages


def read_image_cells(cells: Sequence[Any], embedded_folder: Path | None) -> tuple[str, str]:
    """Return the values for `Question.image` and `Question.named_image`.

    For an image that is only named, they are its name and the empty text. For an embedded one, they are its content
    hash and its name, or the hash again if it has no name.

    Args:
        cells: The record's value in each column that could hold the image, the likeliest first. The later ones only
            serve to name an embedded image.
        embedded_folder: Where to save an embedded image, under its hash. With None it is not saved.
    """
    cell = cells[0]
    if type(cell) is int or (isinstance(cell, str) and len(cell) < _MIN_BASE64_LENGTH):  # the usual cases, kept quick
        return as_text(cell, _DESCRIPTION), ""
    content, own_name = _content_and_name(cell)
    if not isinstance(content, bytes):
        return as_text(own_name, _DESCRIPTION), ""

    key = content_hash(content)
    if embedded_folder:
        _save(content, embedded_folder / key)
    names = [name for name in (*cells[1:], own_name) if isinstance(name, str | int) and name != ""]
    name = as_text(names[0], _DESCRIPTION) if names else ""
    return key, name or key


def _content_and_name(cell: Any) -> tuple[Any, Any]:
    """Return what a cell gives as the image's content, which counts only if it is bytes, and as its name."""
    if isinstance(cell, list):
        if len(cell) > 1:
            raise BadRowError(f"a question can have one image, and this has {len(cell)}")
        cell = cell[0] if cell else None
    content = name = cell
    if isinstance(cell, dict) and not cell.keys().isdisjoint(_IMAGE_RECORD_KEYS):
        content = cell.get("bytes")
        name = cell.get("path") or cell.get("file_name") or cell.get("url")
    if isinstance(name, str):
        decoded = _decode_base64(name)
        if decoded is not None:
            return decoded, None
    return content, name


def _decode_base64(text: str) -> bytes | None:
    """Return the bytes of an image in base64, or None if `text` is something else, such as a long name."""
    start = _BASE64_START.match(text)
    if not start:
        return None
    try:
        return base64.b64decode("".join(text[start.end() :].split()), validate=True)
    except ValueError:
        return None


def _save(content: bytes, path: Path) -> None:
    """Write an embedded image, unless it is there already. An interrupted attempt may have left only part of it."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
