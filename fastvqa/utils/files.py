"""Writing files so that a crash leaves the old one or the new one, and reading them back with damage named."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastvqa.utils.errors import InputError

LOCK = ".lock"
PARTIAL = ".partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(path.name + PARTIAL)
    try:
        draft.unlink(missing_ok=True)
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # safetensors puts a private file in the draft's place
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by another process") from None
    with held:
        yield


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8")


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
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: Any) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(notes)
    with atomically(path) as draft:
        try:
            save_file(tensors, draft, {"notes": text, "crc32": str(_checksum(tensors, text))})
        except SafetensorError as error:
            raise OSError(None, str(error)) from error


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    with reading(path), safe_open(path, "pt") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if _checksum(tensors, metadata["notes"]) != int(metadata["crc32"]):
            raise InputError(f"{path} is damaged: its checksum does not match")
        return tensors, json.loads(metadata["notes"])
