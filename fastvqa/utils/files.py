"""Writing files so that a crash leaves the old one or the new one, and reading them back with damage named."""

import csv
import errno
import io
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastvqa.utils.errors import FileError, InputError

DRAFT_SUFFIX = ".fastvqa-partial"  # ends the name of a file that is being written, so that it is never a user's
_NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_RUST_OS_ERROR = re.compile(r"[^:]+\(os error \d+\)")  # safetensors and tokenizers raise no OSError
_FORMULA = re.compile(r"(?!-?\d+(\.\d+)?\Z)\s*[-=+@＝＋－＠]|[\t\r]")


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk. Windows opens no folder, and flushes only what is open for writing."""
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
    """Reports a write that the system refused, as on a full disk, as a `FileError` that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE and not error.filename:
            raise FileError(error.errno, error.strerror, str(path)) from error
        raise
    except Exception as error:
        if not isinstance(error, InputError) and (cause := _RUST_OS_ERROR.search(str(error))):
            raise FileError(None, cause[0].strip(), str(path)) from error
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with writing(path):
            draft.unlink(missing_ok=True)
            draft.touch()
            mode = draft.stat().st_mode
            yield draft
            draft.chmod(mode)  # safetensors puts a private file in the draft's place
            sync(draft)
            draft.replace(path)
            sync(path.parent)
    except OSError as error:
        raise FileError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding=encoding, newline="")


def as_csv(rows: Iterable[Iterable[Any]], line_end: str = "\r\n") -> str:
    """Text stays text in a spreadsheet: none starts like a formula, and all is quoted, so that no ; starts a cell."""
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator=line_end)
    for row in rows:
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row)
    return table.getvalue()


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """For our own files: whatever is wrong in one, the user needs to hear which file it is."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing") from error
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, SafetensorError) as error:
        raise InputError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def read_manifest(path: Path, what: str, newest: int) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(
            f"{path.parent} is not {what}: " + (f"it has no {path.name}" if path.parent.is_dir() else "no such folder")
        )
    manifest = read_json(path)
    with reading(path):
        if manifest["format"] > newest:
            raise InputError(
                f"{path} has format {manifest['format']}, and this fastvqa reads up to {newest}; upgrade it"
            )
    return manifest


def _checksum(tensors: dict[str, Tensor], notes: str) -> int:
    total = zlib.crc32(notes.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: Any) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(notes)
    with atomic_file(path) as draft:
        save_file(tensors, draft, {"notes": text, "crc32": str(_checksum(tensors, text))})


def read_metadata(path: Path) -> Any:
    with reading(path), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["notes"])


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    # The tensors are copies, since Windows can neither replace nor delete a file that is mapped into memory.
    with reading(path), safe_open(path, "pt", backend="pread") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if _checksum(tensors, metadata["notes"]) != int(metadata["crc32"]):
            raise InputError(f"{path} is damaged: its checksum does not match")
        return tensors, json.loads(metadata["notes"])
