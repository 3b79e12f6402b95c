"""Trains a finished run for more epochs, while the run itself stays whole and usable.

1. The run's checkpoint is copied to its extension: the folder RUN/more-epochs, which is marked as fastvqa's own.
2. The extension is trained, calibrated and scored like any stopped run.
3. The run's old model is kept in RUN/epochs-N. The extension's files replace the run's, and the extension is deleted.

After a crash at any point, `--resume` takes up the same steps again.
"""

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
    """Return the run's extension if more epochs of this very run have begun there, and otherwise `folder` itself."""
    if folder.has_extension and _continues(folder.extension.read_config(), folder.read_config()):
        return folder.extension
    return folder


def _continues(extended: RunConfig, original: RunConfig) -> bool:
    """Return whether `extended` is `original` with more epochs.

    The two may also be equal, since a crash may have come after the extension's config replaced the run's.
    """
    has_same_settings = vars(original.settings) == vars(extended.settings) | {"epochs": original.settings.epochs}
    has_same_data = original.data.fingerprint == extended.data.fingerprint
    original_lengths = [*original.earlier_epochs, original.settings.epochs]
    extended_lengths = [*extended.earlier_epochs, extended.settings.epochs]
    has_same_past = extended_lengths[: len(original_lengths)] == original_lengths
    return has_same_settings and has_same_data and has_same_past


def train_further(folder: RunFolder, config: RunConfig, data: VQADataset, execution: Execution) -> None:
    """Bring the finished run in `folder` to the number of epochs in `config`, by way of its extension."""
    run_on_rank0(lambda: _prepare_extension(folder, config))
    try:
        complete_run(folder.extension, config, data, execution)
    except BaseException:
        if rank() == 0 and _extension_is_only_a_copy(folder):
            _discard(folder.extension.path)
        raise
    run_on_rank0(lambda: _replace_by_extension(folder))


def _extension_is_only_a_copy(folder: RunFolder) -> bool:
    """Return whether the extension has made no progress beyond the run's own checkpoint."""
    extension = folder.extension
    if extension.model.exists() or extension.has_begun_folds or not folder.checkpoint.exists():
        return False
    return filecmp.cmp(extension.checkpoint, folder.checkpoint)


def _prepare_extension(folder: RunFolder, config: RunConfig) -> None:
    """Make the run's extension a stopped run of the new length."""
    extension = folder.extension
    if latest_stage(folder) is folder:
        _create_extension(folder, config)
        return
    extension.extension_marker.touch()  # it has none if an earlier release made it
    if extension.read_config().settings.epochs < config.settings.epochs:  # the user has asked for yet more epochs
        remove(extension.metrics, extension.model, extension.heads)


def _create_extension(folder: RunFolder, config: RunConfig) -> None:
    """Copy all that resuming needs into a new extension, or raise `InputError` before any epoch is spent."""
    if not folder.checkpoint.exists():
        raise InputError(
            f"{folder.path} has no {folder.checkpoint.name} to go on from; "
            f"`--init-from {folder.path}` starts a new run from its weights"
        )
    read_tensors(folder.checkpoint)  # so that damage is reported under this file's name, and not under its copy's
    _refuse_if_taken(folder.extension.path)
    _refuse_if_taken(_path_for_old_model(folder))
    # If `folder` was itself made as an extension, the user has now adopted it as a run, and it must not be deleted.
    remove(folder.extension_marker)
    with atomic_directory(folder.extension.path) as draft:
        _copy([folder.vocabulary, folder.fingerprints, folder.backbone, folder.best, folder.checkpoint], draft)
        extension = RunFolder(draft)
        extension.write_config(config)
        extension.extension_marker.touch()


def _replace_by_extension(folder: RunFolder) -> None:
    """Keep the run's old model, move the finished extension into the run's place, and delete the extension."""
    extension = folder.extension
    _keep_old_model(folder)
    outdated = [old for old, new in zip(folder.parts(), extension.parts(), strict=True) if not new.exists()]
    # The metrics go first and come back last, so that a run with files of both lengths never counts as finished.
    remove(folder.metrics, *outdated)
    _copy(reversed(extension.parts()), folder.path)
    _discard(extension.path)


def _keep_old_model(folder: RunFolder) -> None:
    """Copy the finished model to a run folder of its own, unless an attempt that crashed had come past this step."""
    if not folder.is_finished:
        return
    kept = _path_for_old_model(folder)
    is_already_kept = _has_same_metrics(folder, RunFolder(kept))
    is_already_replaced = _has_same_metrics(folder, folder.extension)
    if is_already_kept or is_already_replaced:
        return
    _refuse_if_taken(kept)
    with atomic_directory(kept) as draft:
        _copy([path for path in folder.parts() if path not in (folder.checkpoint, folder.best)], draft)
    log(f"the model that was finished before stays in {kept}")


def _path_for_old_model(folder: RunFolder) -> Path:
    return folder.path / f"epochs-{folder.read_config().settings.epochs}"


def _has_same_metrics(folder: RunFolder, other: RunFolder) -> bool:
    return other.metrics.exists() and filecmp.cmp(folder.metrics, other.metrics)


def _refuse_if_taken(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"more epochs need the name {path}, which is taken; move that away")


def _copy(paths: Iterable[Path], destination: Path) -> None:
    """Copy those of the files and folders that exist into the folder `destination`, replacing what is there."""
    for path in filter(Path.exists, paths):
        if path.is_dir():
            remove(destination / path.name)
            shutil.copytree(path, destination / path.name)
        else:
            with atomic_file(destination / path.name) as draft:
                shutil.copy2(path, draft)


def _discard(path: Path) -> None:
    """Rename a folder and then delete it, so that a half-deleted one is never resumed."""
    renamed = path.with_name(path.name + DRAFT_SUFFIX)
    remove(renamed)
    path.rename(renamed)
    remove(renamed)
