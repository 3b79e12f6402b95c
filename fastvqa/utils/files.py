"""Writes and reads fastvqa's own files.

A write is atomic: a crash leaves either the old file or the new one. A read that meets damage names the file.
"""

import csv
import errno
import io
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastvqa.utils.errors import FileError, InputError

DRAFT_SUFFIX = ".fastvqa-partial"  # ends the name of a file that is being written, so that it is never a user's
# Keys in the header of a safetensors file.
_METADATA_KEY = "notes"
_CHECKSUM_KEY = "crc32"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RUST_OS_ERROR = re.compile(r"[^:]+\(os error \d+\)")  # safetensors and tokenizers raise no OSError
# Text that a spreadsheet would run as a formula. A plain negative number is safe.
_FORMULA = re.compile(r"(?!-?\d+(\.\d+)?\Z)\s*[-=+@＝＋－＠]|[\t\r]")

StrPath = str | os.PathLike[str]


def as_paths(paths: StrPath | Sequence[StrPath] | None) -> list[Path]:
    """Return no path, one path or a sequence of them as a list."""
    if isinstance(paths, str | os.PathLike):
        return [Path(paths)]
    return [Path(path) for path in paths or ()]


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    # Windows opens no folder, and flushes only what is open for writing.
    is_windows = sys.platform == "win32"
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a write that the system refused, as on a full disk, as a `FileError` that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE and not error.filename:
            raise FileError(error.errno, error.strerror, str(path)) from error
        raise
    except InputError:
        raise
    except Exception as error:
        cause = _RUST_OS_ERROR.search(str(error))
        if cause:
            raise FileError(None, cause[0].strip(), str(path)) from error
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield the path of a draft to write, which replaces `path` when the block ends without an error."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with writing(path):
            draft.unlink(missing_ok=True)
            draft.touch()
            default_mode = draft.stat().st_mode
            yield draft
            draft.chmod(default_mode)  # safetensors puts a private file in the draft's place
            sync(draft)
            draft.replace(path)
            sync(path.parent)
    except OSError as error:
        raise FileError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def remove(*paths: Path) -> None:
    """Delete files and whole folders, where they exist."""
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    """Write a text file atomically, with its line ends as they are."""
    with atomic_file(path) as draft:
        draft.write_text(text, encoding=encoding, newline="")


def as_csv(rows: Iterable[Iterable[Any]], line_end: str = "\r\n") -> str:
    """Return `rows` as CSV in which a spreadsheet reads all text as text.

    Text that starts like a formula gets an apostrophe in front. All text is quoted, so that a spreadsheet that
    separates cells by semicolons cannot start a new cell within it.
    """
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator=line_end)
    for row in rows:
        writer.writerow([f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row])
    return table.getvalue()


def write_json(path: Path, value: Any) -> None:
    """Write a JSON file atomically. NaN and infinity are refused, since JSON has neither."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_json_list(path: Path, items: Iterable[Any]) -> None:
    """Write a long JSON list atomically, with one item on each line, in a fraction of the time that indenting takes."""
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
    write_text(path, "[\n" + ",\n".join(map(encode, items)) + "\n]\n")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error of parsing one of fastvqa's own files into an `InputError` that names it as missing or damaged."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing") from error
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, SafetensorError) as error:
        raise InputError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def read_json(path: Path) -> Any:
    """Return the value of one of fastvqa's own JSON files."""
    with reading(path):
        return json.loads(path.read_bytes())


def read_manifest(path: Path, what: str, newest: int) -> dict[str, Any]:
    """Return the JSON file that describes a stored folder, and refuse one that a later release wrote.

    Args:
        path: The file, such as a run folder's run.json.
        what: The kind of folder, such as "a run", for messages.
        newest: The highest format version that this release reads.
    """
    if not path.parent.is_dir():
        raise InputError(f"{path.parent} is not {what}: no such folder")
    if not path.is_file():
        raise InputError(f"{path.parent} is not {what}: it has no {path.name}")
    manifest = read_json(path)
    with reading(path):
        if manifest["format"] > newest:
            raise InputError(
                f"{path} has format {manifest['format']}, and this fastvqa reads up to {newest}; upgrade it"
            )
    return manifest


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: Any) -> None:
    """Write a safetensors file atomically, with any JSON value as its `metadata` and a checksum of both."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata_text = json.dumps(metadata)
    header = {_METADATA_KEY: metadata_text, _CHECKSUM_KEY: str(_checksum(tensors, metadata_text))}
    with atomic_file(path) as draft:
        save_file(tensors, draft, header)


def read_metadata(path: Path) -> Any:
    """Return the metadata that `write_tensors` stored, without reading the tensors or checking their checksum."""
    with reading(path), safe_open(path, "pt") as file:
        return json.loads(file.metadata()[_METADATA_KEY])


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and the metadata that `write_tensors` stored, and refuse a file that has changed since."""
    # "pread" copies the tensors, since Windows can neither replace nor delete a file that is mapped into memory.
    with reading(path), safe_open(path, "pt", backend="pread") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        header = file.metadata()
        metadata_text = header[_METADATA_KEY]
        if _checksum(tensors, metadata_text) != int(header[_CHECKSUM_KEY]):
            raise InputError(f"{path} is damaged: its checksum does not match")
        return tensors, json.loads(metadata_text)


def _checksum(tensors: dict[str, Tensor], metadata_text: str) -> int:
    """Return the CRC-32 of the metadata followed by the tensors' bytes, in the order of their names."""
    checksum = zlib.crc32(metadata_text.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            content = tensors[name].reshape(-1).view(torch.uint8).numpy()
            checksum = zlib.crc32(content.data, checksum)
    return checksum
