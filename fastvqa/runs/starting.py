"""What `train` does with the folder that it is given: a new run, a resumed one, more epochs, or several seeds."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastvqa.data.dataset import VQADataset
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.prepared import open_data
from fastvqa.report.comparison import ScoredRun
from fastvqa.runs.config import DataSource, RunConfig
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.more_epochs import latest_stage, train_further
from fastvqa.runs.training import Execution, complete_run
from fastvqa.settings import GENERAL
from fastvqa.utils.console import log
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json
from fastvqa.utils.outputs import contents


def train_run(
    folder: RunFolder, choices: Mapping[str, Any], data_path: Path | None, resume: bool, execution: Execution
) -> ScoredRun:
    if seeds := " ".join(map(str, folder.seeds())):
        raise InputError(f"{folder.path} holds a run for each seed; to go on, give --resume --seeds {seeds}")
    if resume:
        folder.refuse_if_exported()
    with ExitStack() as claim:
        run_on_rank0(lambda: claim.enter_context(folder.claimed(resume)))
        latest = latest_stage(folder)
        before = latest.read_config() if latest.manifest.exists() else None
        data = open_data(data_path) if data_path or not before else before.data.open()
        if not (before and latest.has_progress):
            complete_run(
                folder, _new_record(folder, (before.given if before else {}) | dict(choices), data), data, execution
            )
        else:
            record = before.resumed(choices, data, folder.path)
            is_longer = record.settings.epochs > before.settings.epochs
            if latest is not folder or (is_longer and (folder.model.exists() or folder.metrics.exists())):
                train_further(folder, record, data, execution)
            elif folder.is_finished:
                log(f"{folder.path} is already finished")
            else:
                complete_run(folder, record, data, execution)
        return ScoredRun(folder.path, folder.read_config().training_setup(), read_json(folder.metrics))


def _new_record(folder: RunFolder, choices: dict[str, Any], data: VQADataset) -> RunConfig:
    inherited, saved = None, None
    if choices.get("init_from"):
        source = folder.source(choices["init_from"], choices.get("seed", GENERAL["seed"].default))
        record = source.read_config()
        inherited, saved = record.settings, source.backbone
        if "memory" in record.given:  # among the choices, so that it is passed on again
            choices = {"memory": inherited.memory} | choices
    settings = resolve(choices, len(data.split("train")), inherited, saved)
    width = data.store.width if data.store else 0
    return RunConfig(settings, choices, data.encoder, width, DataSource.of(data), DataSource.of(data))


def train_seeds(
    folder: RunFolder,
    seeds: Sequence[int],
    choices: Mapping[str, Any],
    data_path: Path | None,
    resume: bool,
    execution: Execution,
) -> list[ScoredRun]:
    """Each seed's run has its own lock, so that several jobs can share the seeds."""
    numbers = [GENERAL["seed"].checked("seeds", seed) for seed in seeds]
    if not numbers or len(set(numbers)) < len(numbers):
        raise InputError(f"--seeds needs one or more different numbers, got {numbers}")
    shared, data_path = run_on_rank0(lambda: _shared_by_seeds(folder, choices, data_path, resume))
    with folder.left_as_found():
        return [
            train_run(folder.inner(f"seed-{n}"), shared | {"seed": n}, data_path, resume, execution) for n in numbers
        ]


def _shared_by_seeds(
    folder: RunFolder, choices: Mapping[str, Any], data_path: Path | None, resume: bool
) -> tuple[dict[str, Any], Path | None]:
    """The choices and the data of every seed. Seeds that have yet to start take them from one that has."""
    runs = folder.seeds().values()
    if folder.path.is_file() or folder.manifest.exists() or (contents(folder.path) and not runs):
        raise InputError(f"{folder.path} is in use for something other than --seeds; choose another --out")
    if runs and not resume:
        raise InputError(f"{folder.path} already holds runs; choose another --out, or add --resume")
    choices = {name: value for name, value in choices.items() if name != "seed"}  # a config file may hold one
    started = [latest_stage(run) for run in runs if run.has_progress]
    if not started:
        return choices, data_path
    record = started[0].read_config()
    data = open_data(data_path) if data_path else record.data.open()
    return record.resumed(choices, data, folder.path).given | choices, Path(data.path) if data.path else None
