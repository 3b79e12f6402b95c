"""`--resume` with a larger `--epochs`: a run, finished or not, goes on from its last checkpoint."""

import shutil
from dataclasses import replace

from fastvqa.run_folder import Record, RunFolder
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import PARTIAL


def extend(folder: RunFolder, record: Record, epochs: int) -> Record:
    """Makes `folder` a stopped run of `epochs`. A finished model is first copied, as a run, to a folder inside."""
    if not folder.checkpoint.exists():
        raise InputError(
            f"{folder.path} has no {folder.checkpoint.name} to go on from; "
            f"`--init-from {folder.path}` starts a new run from its weights"
        )
    earlier = folder.path / f"epochs-{record.settings.epochs}"
    if folder.metrics.exists() and not earlier.exists():
        draft = earlier.with_name(earlier.name + PARTIAL)
        not_needed = shutil.ignore_patterns(folder.checkpoint.name, folder.best.name, "epochs-*")
        shutil.copytree(folder.path, draft, ignore=not_needed, dirs_exist_ok=True)
        draft.rename(earlier)
        log(f"the model of {record.settings.epochs} epochs stays in {earlier}")
    # In this order, a crash leaves a run that --resume finishes at its old length.
    for file in (folder.metrics, folder.report, folder.model, folder.heads):
        file.unlink(missing_ok=True)
    longer = replace(record, settings=record.settings.replace(epochs=epochs), given=record.given | {"epochs": epochs})
    folder.start(longer, folder.read_vocabulary())
    return longer
