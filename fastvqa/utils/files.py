"""Writing files so that a crash leaves the old one or the new one, and reading them back with damage named."""

import csv
import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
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
_DRAFT = ".draft"  # marks a folder that `built_aside` made, and so may clear
_FORMULA = re.compile(r"(?!-?\d+(\.\d+)?\Z)\s*[-=+@＝＋－＠]|[\t\r]")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(path.name + PARTIAL)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.unlink(missing_ok=True)
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # safetensors puts a private file in the draft's place
        _sync(draft)
        draft.replace(path)
        _sync(path.parent)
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


@contextmanager
def built_aside(out: Path, is_worth_keeping: Callable[[Path], bool] = lambda draft: False) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `out` only once it is whole. An unfinished one may be kept for later."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists; choose another --out")
    out = out.resolve()
    draft = out.with_name(out.name + PARTIAL)
    draft.mkdir(parents=True, exist_ok=True)
    leftovers = [path for path in draft.iterdir() if path.name not in (LOCK, _DRAFT)]
    if leftovers and not (draft / _DRAFT).exists():
        raise InputError(f"{draft} is in the way, and was not made by fastvqa; choose another --out")
    with locked(draft):
        (draft / _DRAFT).touch()
        if not is_worth_keeping(draft):
            remove(*leftovers)
        try:
            yield draft
        except BaseException:
            if not is_worth_keeping(draft):
                remove(draft)
            raise
        for path in draft.rglob("*"):
            _sync(path)
        draft.rename(out)
    remove(out / _DRAFT, out / LOCK)


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with atomically(path) as draft:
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
    with atomically(path) as draft:
        try:
            save_file(tensors, draft, {"notes": text, "crc32": str(_checksum(tensors, text))})
        except SafetensorError as error:
            raise OSError(None, str(error)) from error


def read_notes(path: Path) -> Any:
    with reading(path), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["notes"])


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    with reading(path), safe_open(path, "pt") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if _checksum(tensors, metadata["notes"]) != int(metadata["crc32"]):
            raise InputError(f"{path} is damaged: its checksum does not match")
        return tensors, json.loads(metadata["notes"])
