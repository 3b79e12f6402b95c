"""The files and folders that a command is told to write: one process holds each, and nothing of the user's is lost."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastvqa.utils.errors import FileError, InputError
from fastvqa.utils.files import remove, sync, writing

_LOCK = ".lock"
_PARTIAL = ".partial"  # ends the name of a folder that is being built
_WORK = ".fastvqa-work"  # ends the name of the folder that holds a new file's draft
LOCK_SUFFIX = ".fastvqa-lock"
_DRAFT = ".draft"  # marks a folder that `atomic_directory` made, and so may clear
_NOT_CONTENTS = {_LOCK, "lost+found", ".DS_Store"}  # a new volume has the second, and macOS leaves the third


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
    return _holding(folder / _LOCK, folder)


def _locked_beside(path: Path) -> AbstractContextManager[None]:
    return _holding(path.with_name(path.name + LOCK_SUFFIX), path)


def contents(folder: Path) -> set[str]:
    """Returns the names in `folder`, if it exists, but for those that leave it as good as empty."""
    return {path.name for path in folder.glob("*")} - _NOT_CONTENTS


@contextmanager
def removed_if_empty(folder: Path) -> Iterator[None]:
    """Removes `folder` at the end if nothing is in it. It is for a folder that the command itself makes."""
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()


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
            sync(draft)
            draft.replace(out)
            sync(out.parent)
        except FileError as error:
            if error.filename == str(draft):
                error.filename = str(out)
            raise
        finally:
            remove(work)


@contextmanager
def atomic_directory(
    out: Path, is_worth_keeping: Callable[[Path], bool] = lambda draft: False, manifest: str = ""
) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `out` only once it is whole. An unfinished one may be kept for later.

    An `out` that exists and is empty stays, since it may be a mount point or have permissions of its own. The draft
    is then built inside it and moved up, and the file named `manifest`, without which nothing opens it, goes last.
    """
    place = out.resolve()
    is_inside = place.is_dir()
    draft = place / _PARTIAL if is_inside else place.with_name(place.name + _PARTIAL)
    taken = InputError(f"{out} already exists; choose another --out")
    if place.is_file() or (contents(place) and not (draft / _DRAFT).exists()):
        raise taken
    place.parent.mkdir(parents=True, exist_ok=True)
    with locked(place) if is_inside else _locked_beside(place):
        if is_inside:
            _undo_moving_up(draft)
        if contents(place) - {_PARTIAL}:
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
                sync(path)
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
    sync(draft / _DRAFT)
    for name in names:
        (draft / name).rename(draft.parent / name)
    sync(draft.parent)
    remove(draft)


def _undo_moving_up(draft: Path) -> None:
    """Takes back what a move that was cut short had put in the draft's parent. A whole result stays there."""
    if (draft / _DRAFT).exists() and (left := _built(draft)):
        listed = set((draft / _DRAFT).read_text(encoding="utf-8").splitlines())
        for name in (listed - left) & contents(draft.parent):
            (draft.parent / name).rename(draft / name)
