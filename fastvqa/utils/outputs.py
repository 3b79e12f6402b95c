"""Writes the files and folders that a user names as a command's output.

No command overwrites anything of yours. An output that exists is refused before any work, and so is one that another
command is writing. There are three exceptions: an empty folder is filled, `train --resume` goes on with its run, and
`evaluate --report` replaces a report that fastvqa wrote.

Implementation:

An output is built as a draft beside its final place, under a lock that keeps other processes out, and takes its name
only once it is whole. Nothing that the user had is ever overwritten or deleted.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastvqa.utils.errors import FileError, InputError
from fastvqa.utils.files import remove, sync, writing

LOCK_SUFFIX = ".fastvqa-lock"  # of the lock beside an output that does not exist yet
_LOCK_NAME = ".lock"  # of the lock inside a folder that does
_SCRATCH_SUFFIX = ".fastvqa-work"  # of the folder that holds a new file's draft
_DRAFT_SUFFIX = ".partial"  # of a folder that is being built
_DRAFT_MARKER = ".draft"  # the file by which `atomic_directory` knows a draft as its own, and so may clear it
# A folder with only these counts as empty. A new volume has the second, and macOS leaves the third.
_IGNORED_NAMES = {_LOCK_NAME, "lost+found", ".DS_Store"}


def locked(folder: Path) -> AbstractContextManager[None]:
    """Keep other fastvqa processes out of an existing folder. Windows can neither rename nor delete it meanwhile."""
    return _hold_lock(folder / _LOCK_NAME, folder)


def _locked_from_outside(path: Path) -> AbstractContextManager[None]:
    """Keep other fastvqa processes from a path that need not exist, by a lock file beside it."""
    return _hold_lock(path.with_name(path.name + LOCK_SUFFIX), path)


@contextmanager
def _hold_lock(lock_file: Path, guarded: Path) -> Iterator[None]:
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{guarded} is in use by another process") from None
    with lock, writing(guarded):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes no open file, and there filelock does it on release
                lock_file.unlink()


def contents(folder: Path) -> set[str]:
    """Return the names in `folder`, apart from locks and the system's own files. A missing folder has none."""
    return {path.name for path in folder.glob("*")} - _IGNORED_NAMES


@contextmanager
def removed_if_empty(folder: Path) -> Iterator[None]:
    """Remove `folder` at the end if nothing is in it. Use it only for a folder that the command itself makes."""
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def new_file(
    out: Path, flag: str = "--out", is_replaceable: Callable[[Path], bool] = lambda out: False
) -> Iterator[Path]:
    """Reserve the file `out`, and yield the path of a draft that becomes it when the block ends without an error.

    The draft lies in a folder of its own, where the caller may keep other scratch files. That folder is removed at
    the end or, if the process is killed, by the next call for the same `out`.

    Args:
        out: The file to write.
        flag: The flag by which the user named it, for messages.
        is_replaceable: Whether an existing file may be overwritten, as one of fastvqa's own reports may.

    Raises:
        InputError: `out` exists, or another process is writing it.
    """

    def refuse_to_overwrite() -> None:
        if not os.path.lexists(out):
            return
        if not (out.is_file() and is_replaceable(out)):
            raise InputError(f"{out} already exists; choose another {flag}")

    if out.is_dir():  # checked before the lock, since a path such as "." has no name to add a suffix to
        refuse_to_overwrite()
    scratch = out.with_name(out.name + _SCRATCH_SUFFIX)
    draft = scratch / out.name
    out.parent.mkdir(parents=True, exist_ok=True)
    with _locked_from_outside(out):
        remove(scratch)
        refuse_to_overwrite()
        scratch.mkdir()
        try:
            yield draft
            refuse_to_overwrite()  # another program may have written it meanwhile
            sync(draft)
            draft.replace(out)
            sync(out.parent)
        except FileError as error:
            if error.filename == str(draft):
                error.filename = str(out)  # the name that the user knows
            raise
        finally:
            remove(scratch)


@contextmanager
def atomic_directory(
    out: Path, is_worth_keeping: Callable[[Path], bool] = lambda draft: False, manifest: str = ""
) -> Iterator[Path]:
    """Yield a draft folder to fill, which becomes `out` when the block ends without an error.

    Usually the draft lies beside `out`, and is renamed. But an empty `out` that already exists must stay, since it may
    be a mount point or have permissions of its own. Then the draft lies inside it, and its files are moved up.

    Args:
        out: The folder to write. It must be missing or empty.
        is_worth_keeping: Whether an unfinished draft should be kept, so that the next call can go on with it.
        manifest: The name of the file without which the folder cannot be opened. It is moved up last.

    Raises:
        InputError: `out` holds something, or another process is writing it.
    """
    target = out.resolve()
    builds_inside = target.is_dir()
    draft = target / _DRAFT_SUFFIX if builds_inside else target.with_name(target.name + _DRAFT_SUFFIX)
    already_exists = InputError(f"{out} already exists; choose another --out")
    # Beside a draft of ours, the target's files may be from a move that was interrupted.
    if target.is_file() or (contents(target) and not _is_our_draft(draft)):
        raise already_exists
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = locked(target) if builds_inside else _locked_from_outside(target)
    with lock:
        if builds_inside:
            _undo_interrupted_move(draft)
        if contents(target) - {_DRAFT_SUFFIX}:
            raise already_exists
        with _building(draft, is_worth_keeping):
            yield draft
        if builds_inside:
            _move_up(draft, last=manifest)
        else:
            draft.rename(target)
            remove(target / _DRAFT_MARKER)


@contextmanager
def _building(draft: Path, is_worth_keeping: Callable[[Path], bool]) -> Iterator[None]:
    """Make or reuse a draft folder, and flush it at the end. After an error, remove it unless it is worth keeping."""
    if draft.is_file() or (contents(draft) and not _is_our_draft(draft)):
        raise InputError(f"{draft} is in the way, and was not made by fastvqa; choose another --out")
    draft.mkdir(exist_ok=True)
    try:
        (draft / _DRAFT_MARKER).write_bytes(b"")
        if not is_worth_keeping(draft):
            for name in _names_in_draft(draft):
                remove(draft / name)
        yield
        for path in draft.rglob("*"):
            sync(path)
    except BaseException:
        if not is_worth_keeping(draft):
            remove(draft)
        raise


def _is_our_draft(folder: Path) -> bool:
    return (folder / _DRAFT_MARKER).exists()


def _names_in_draft(draft: Path) -> set[str]:
    return contents(draft) - {_DRAFT_MARKER}


def _move_up(draft: Path, last: str) -> None:
    """Move a draft's files into its parent, ending with the one named `last`, and remove the draft.

    Their names are first written into the draft's marker, so that an interrupted move can be undone.
    """
    names = sorted(_names_in_draft(draft), key=lambda name: name == last)
    for name in names:
        if os.path.lexists(draft.parent / name):
            raise InputError(f"{draft.parent / name} has appeared meanwhile, so the result stays in {draft}")
    marker = draft / _DRAFT_MARKER
    marker.write_text("\n".join(names), encoding="utf-8")
    sync(marker)
    for name in names:
        (draft / name).rename(draft.parent / name)
    sync(draft.parent)
    remove(draft)


def _undo_interrupted_move(draft: Path) -> None:
    """Take back into the draft the files that an interrupted `_move_up` had already put in its parent."""
    if not _is_our_draft(draft):
        return
    not_moved = _names_in_draft(draft)
    if not not_moved:
        return  # the move had finished, so the parent holds a whole result
    to_move = set((draft / _DRAFT_MARKER).read_text(encoding="utf-8").splitlines())
    moved = (to_move - not_moved) & contents(draft.parent)
    for name in moved:
        (draft.parent / name).rename(draft / name)
