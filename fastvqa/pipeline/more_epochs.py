"""More epochs for a finished run. They are trained in a folder inside it, and the run is untouched until they end."""

import filecmp
import shutil
from collections.abc import Iterable
from pathlib import Path

from fastvqa.data.folder import VQADataset
from fastvqa.pipeline.training_run import Execution, complete
from fastvqa.run.record import Record
from fastvqa.run.run_folder import RunFolder
from fastvqa.utils.console import log
from fastvqa.utils.distributed import rank, run_on_rank0
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import atomically, read_tensors, remove
from fastvqa.utils.outputs import built_aside


def train_further(folder: RunFolder, record: Record, data: VQADataset, execution: Execution) -> None:
    longer = folder.longer
    run_on_rank0(lambda: _begin(folder, record))
    try:
        complete(longer, record, data, execution)
    except BaseException:
        is_a_copy = rank() == 0 and folder.checkpoint.exists() and filecmp.cmp(longer.checkpoint, folder.checkpoint)
        if is_a_copy and not longer.model.exists():
            remove(longer.path)
        raise
    run_on_rank0(lambda: _take_over(folder))


def _copy(paths: Iterable[Path], into: Path) -> None:
    for path in filter(Path.exists, paths):
        if path.is_dir():
            remove(into / path.name)
            shutil.copytree(path, into / path.name)
        else:
            with atomically(into / path.name) as draft:
                shutil.copy2(path, draft)


def _begin(folder: RunFolder, record: Record) -> None:
    """Makes `folder.longer` a stopped run of the new length."""
    longer = folder.longer
    if not longer.checkpoint.exists():
        if not folder.checkpoint.exists():
            raise InputError(
                f"{folder.path} has no {folder.checkpoint.name} to go on from; "
                f"`--init-from {folder.path}` starts a new run from its weights"
            )
        read_tensors(folder.checkpoint)  # so that damage is found under its own name
        remove(longer.path)
        with built_aside(longer.path) as draft:
            _copy([folder.vocabulary, folder.seen, folder.backbone, folder.best, folder.checkpoint], draft)
            RunFolder(draft).write_record(record)
    elif longer.read_record().settings.epochs < record.settings.epochs:
        remove(longer.metrics, longer.model, longer.heads)


def _take_over(folder: RunFolder) -> None:
    """Keeps the old model as a run of its own, and copies the new one in. After a crash, --resume does it again."""
    earlier = folder.path / f"epochs-{folder.read_record().settings.epochs}"
    if folder.is_finished and not earlier.exists() and not filecmp.cmp(folder.metrics, folder.longer.metrics):
        with built_aside(earlier) as draft:
            _copy((path for path in folder.parts() if path not in (folder.checkpoint, folder.best)), draft)
        log(f"the model that was finished before stays in {earlier}")
    spent = folder.path / "more-epochs.spent"  # a rename is at once, so a half-deleted folder is never resumed
    outdated = [old for old, new in zip(folder.parts(), folder.longer.parts(), strict=True) if not new.exists()]
    remove(folder.metrics, spent, *outdated)
    _copy(reversed(folder.longer.parts()), folder.path)
    remove(folder.longer.path.rename(spent))
