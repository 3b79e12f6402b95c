"""More epochs for a finished run. They are trained in a folder inside it, and the run is untouched until they end."""

import filecmp
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from fastvqa.data.dataset import VQADataset
from fastvqa.runs.config import RunConfig
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.training import Execution, complete_run
from fastvqa.utils.console import log
from fastvqa.utils.distributed import rank, run_on_rank0
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import DRAFT_SUFFIX, atomic_file, read_tensors, remove
from fastvqa.utils.outputs import atomic_directory


def latest_stage(folder: RunFolder) -> RunFolder:
    """Returns `folder.longer` if more epochs of this run have begun there, and otherwise `folder`."""
    if not (folder.longer.has_progress and folder.longer.manifest.exists()):
        return folder
    own = folder.read_config()
    longer = folder.longer.read_config()
    has_same_settings = vars(own.settings) == vars(longer.settings) | {"epochs": own.settings.epochs}
    has_same_data = own.data.fingerprint == longer.data.fingerprint
    return folder.longer if has_same_settings and has_same_data and _grew_from(longer, own) else folder


def _grew_from(longer: RunConfig, own: RunConfig) -> bool:
    """Whether `longer` was given more epochs after `own`'s. A take-over that was cut short leaves the two alike."""
    own_lengths = [*own.earlier_epochs, own.settings.epochs]
    lengths = [*longer.earlier_epochs, longer.settings.epochs]
    return bool(longer.earlier_epochs) and lengths[: len(own_lengths)] == own_lengths


def train_further(folder: RunFolder, record: RunConfig, data: VQADataset, execution: Execution) -> None:
    longer = folder.longer
    run_on_rank0(lambda: _begin(folder, record))
    try:
        complete_run(longer, record, data, execution)
    except BaseException:
        is_a_copy = rank() == 0 and folder.checkpoint.exists() and filecmp.cmp(longer.checkpoint, folder.checkpoint)
        if is_a_copy and not longer.model.exists():
            _discard(longer.path)
        raise
    run_on_rank0(lambda: _take_over(folder))


def _copy(paths: Iterable[Path], into: Path) -> None:
    for path in filter(Path.exists, paths):
        if path.is_dir():
            remove(into / path.name)
            shutil.copytree(path, into / path.name)
        else:
            with atomic_file(into / path.name) as draft:
                shutil.copy2(path, draft)


def _begin(folder: RunFolder, record: RunConfig) -> None:
    """Makes `folder.longer` a stopped run of the new length."""
    longer = folder.longer
    if latest_stage(folder) is folder:
        if not folder.checkpoint.exists():
            raise InputError(
                f"{folder.path} has no {folder.checkpoint.name} to go on from; "
                f"`--init-from {folder.path}` starts a new run from its weights"
            )
        read_tensors(folder.checkpoint)  # so that damage is found under its own name
        for needed in (longer.path, _place_of_earlier(folder)):
            _refuse_if_taken(needed)
        with atomic_directory(longer.path) as draft:
            _copy([folder.vocabulary, folder.seen, folder.backbone, folder.best, folder.checkpoint], draft)
            RunFolder(draft).write_config(record)
    elif longer.read_config().settings.epochs < record.settings.epochs:
        remove(longer.metrics, longer.model, longer.heads)


def _refuse_if_taken(needed: Path) -> None:
    if os.path.lexists(needed):
        raise InputError(f"more epochs need the name {needed}, which is taken; move that away")


def _has_same_metrics(folder: RunFolder, other: RunFolder) -> bool:
    return other.metrics.exists() and filecmp.cmp(folder.metrics, other.metrics)


def _take_over(folder: RunFolder) -> None:
    """Keeps the old model as a run of its own, and copies the new one in. After a crash, --resume does it again."""
    earlier = _place_of_earlier(folder)
    if folder.is_finished and not any(_has_same_metrics(folder, run) for run in (RunFolder(earlier), folder.longer)):
        _refuse_if_taken(earlier)
        with atomic_directory(earlier) as draft:
            _copy((path for path in folder.parts() if path not in (folder.checkpoint, folder.best)), draft)
        log(f"the model that was finished before stays in {earlier}")
    outdated = [old for old, new in zip(folder.parts(), folder.longer.parts(), strict=True) if not new.exists()]
    remove(folder.metrics, *outdated)
    _copy(reversed(folder.longer.parts()), folder.path)
    _discard(folder.longer.path)


def _place_of_earlier(folder: RunFolder) -> Path:
    """Returns where the finished model is kept once more epochs have replaced it."""
    return folder.path / f"epochs-{folder.read_config().settings.epochs}"


def _discard(path: Path) -> None:
    """Deletes a folder under another name, so that a half-deleted one is never resumed."""
    spent = path.with_name(path.name + DRAFT_SUFFIX)
    remove(spent)
    remove(path.rename(spent))
