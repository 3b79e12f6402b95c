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
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastvqa.utils.errors import FileError, InputError

LOCK = ".lock"
PARTIAL = ".partial"  # ends the name of a folder that is being built
UNFINISHED = ".fastvqa-partial"  # ends the name of a file that is being written, so that it is never a user's
_WORK = ".fastvqa-work"
_LOCK_BESIDE = ".fastvqa-lock"
_DRAFT = ".draft"  # marks a folder that `built_aside` made, and so may clear
_NOT_CONTENTS = {LOCK, "lost+found", ".DS_Store"}  # a new volume has the second, and macOS leaves the third
_NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_RUST_OS_ERROR = re.compile(r"[^:]+\(os error \d+\)")  # safetensors and tokenizers raise no OSError
_FORMULA = re.compile(r"(?!-?\d+(\.\d+)?\Z)\s*[-=+@＝＋－＠]|[\t\r]")


def _sync(path: Path) -> None:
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
def atomically(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(path.name + UNFINISHED)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with writing(path):
            draft.unlink(missing_ok=True)
            draft.touch()
            mode = draft.stat().st_mode
            yield draft
            draft.chmod(mode)  # safetensors puts a private file in the draft's place
            _sync(draft)
            draft.replace(path)
            _sync(path.parent)
    except OSError as error:
        raise FileError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _holding(lock: Path, guarded: Path) -> Iterator[None]:
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{guarded} is in use by another process") from None
    with held, writing(guarded):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes no open file, and there filelock does it on release
                lock.unlink()


def locked(folder: Path) -> AbstractContextManager[None]:
    """Keeps other processes out of `folder`. Windows can neither rename nor delete it meanwhile."""
    return _holding(folder / LOCK, folder)


def _locked_beside(path: Path) -> AbstractContextManager[None]:
    return _holding(path.with_name(path.name + _LOCK_BESIDE), path)


def contents(folder: Path) -> set[str]:
    """Returns the names in `folder`, if it exists, but for those that leave it as good as empty."""
    return {path.name for path in folder.glob("*")} - _NOT_CONTENTS


@contextmanager
def new_file(
    out: Path, flag: str = "--out", is_replaceable: Callable[[Path], bool] = lambda out: False
) -> Iterator[Path]:
    """Reserves a file that the user named with `flag`, and yields a draft that becomes it at the end.

    The draft's folder may hold other scratch files. It is removed at the end or, after a kill, by the next try.
    """

    def refuse_to_overwrite() -> None:
        if os.path.lexists(out) and not (out.is_file() and is_replaceable(out)):
            raise InputError(f"{out} already exists; choose another {flag}")

    if out.is_dir():
        refuse_to_overwrite()
    work = out.with_name(out.name + _WORK)
    draft = work / out.name
    out.parent.mkdir(parents=True, exist_ok=True)
    with _locked_beside(out):
        remove(work)
        refuse_to_overwrite()
        work.mkdir()
        try:
            yield draft
            refuse_to_overwrite()  # another program may have written it meanwhile
            _sync(draft)
            draft.replace(out)
            _sync(out.parent)
        except FileError as error:
            if error.filename == str(draft):
                error.filename = str(out)
            raise
        finally:
            remove(work)


@contextmanager
def built_aside(
    out: Path, is_worth_keeping: Callable[[Path], bool] = lambda draft: False, manifest: str = ""
) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `out` only once it is whole. An unfinished one may be kept for later.

    An `out` that exists and is empty stays, since it may be a mount point or have permissions of its own. The draft
    is then built inside it and moved up, and the file named `manifest`, without which nothing opens it, goes last.
    """
    place = out.resolve()
    is_inside = place.is_dir()
    draft = place / PARTIAL if is_inside else place.with_name(place.name + PARTIAL)
    taken = InputError(f"{out} already exists; choose another --out")
    if place.is_file() or (contents(place) and not (draft / _DRAFT).exists()):
        raise taken
    place.parent.mkdir(parents=True, exist_ok=True)
    with locked(place) if is_inside else _locked_beside(place):
        if is_inside:
            _undo_moving_up(draft)
        if contents(place) - {PARTIAL}:
            raise taken
        if draft.is_file() or (contents(draft) and not (draft / _DRAFT).exists()):
            raise InputError(f"{draft} is in the way, and was not made by fastvqa; choose another --out")
        draft.mkdir(exist_ok=True)
        try:
            (draft / _DRAFT).write_bytes(b"")
            if not is_worth_keeping(draft):
                remove(*(draft / name for name in _built(draft)))
            yield draft
            for path in draft.rglob("*"):
                _sync(path)
        except BaseException:
            if not is_worth_keeping(draft):
                remove(draft)
            raise
        if is_inside:
            _move_up(draft, manifest)
        else:
            draft.rename(place)
            remove(place / _DRAFT)


def _built(draft: Path) -> set[str]:
    return contents(draft) - {_DRAFT}


def _move_up(draft: Path, last: str) -> None:
    """Moves what a draft holds into its parent. The draft's mark lists it first, so that the move can be undone."""
    names = sorted(_built(draft), key=lambda name: name == last)
    for name in names:
        if os.path.lexists(draft.parent / name):
            raise InputError(f"{draft.parent / name} has appeared meanwhile, so the result stays in {draft}")
    (draft / _DRAFT).write_text("\n".join(names), encoding="utf-8")
    _sync(draft / _DRAFT)
    for name in names:
        (draft / name).rename(draft.parent / name)
    _sync(draft.parent)
    remove(draft)


def _undo_moving_up(draft: Path) -> None:
    """Takes back what a move that was cut short had put in the draft's parent. A whole result stays there."""
    if (draft / _DRAFT).exists() and (left := _built(draft)):
        listed = set((draft / _DRAFT).read_text(encoding="utf-8").splitlines())
        for name in (listed - left) & contents(draft.parent):
            (draft.parent / name).rename(draft / name)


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
        save_file(tensors, draft, {"notes": text, "crc32": str(_checksum(tensors, text))})


def read_notes(path: Path) -> Any:
    with reading(path), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["notes"])


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    # The tensors are copies, since Windows can neither replace nor delete a file that is mapped into memory.
    with reading(path), safe_open(path, "pt", backend="pread") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if _checksum(tensors, metadata["notes"]) != int(metadata["crc32"]):
            raise InputError(f"{path} is damaged: its checksum does not match")
        return tensors, json.loads(metadata["notes"])
