"""Decides what `train` does with its folder: start a run, resume one, give it more epochs, or train several seeds.

Here, `choices` are the settings that the user gave, by name. All other settings take their defaults or stored values.
"""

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
    """Train one run in `folder` to its end, and return its metrics.

    Args:
        folder: Where the run is kept.
        choices: The user's settings.
        data_path: The prepared data. None is a resumed run's own data, and for a new run the synthetic task.
        resume: Whether the folder may already hold a run, which is then continued.
        execution: The device, and the other options that do not define the run.
    """
    if folder.seeds():
        seeds = " ".join(map(str, folder.seeds()))
        raise InputError(f"{folder.path} holds a run for each seed; to go on, give --resume --seeds {seeds}")
    if resume:
        folder.refuse_if_exported()
    with ExitStack() as claim:
        run_on_rank0(lambda: claim.enter_context(folder.claimed(resume)))
        latest = latest_stage(folder)  # the run itself, or the folder inside it in which more epochs have begun
        stored = latest.read_config() if latest.manifest.exists() else None
        data = _open_training_data(data_path, stored)
        if stored is not None and latest.has_progress:
            config = stored.resumed(choices, data, folder.path)
            has_more_epochs = config.settings.epochs > stored.settings.epochs
            has_model_to_keep = folder.model.exists() or folder.metrics.exists()
            has_begun_more_epochs = latest is not folder
            if has_begun_more_epochs or (has_more_epochs and has_model_to_keep):
                train_further(folder, config, data, execution)
            elif folder.is_finished:
                log(f"{folder.path} is already finished")
            else:
                complete_run(folder, config, data, execution)
        else:
            # A run that stopped before its first checkpoint starts afresh, so the user may still change any setting.
            earlier_choices = stored.given if stored is not None else {}
            config = _new_config(folder, earlier_choices | dict(choices), data)
            complete_run(folder, config, data, execution)
        return ScoredRun(folder.path, folder.read_config().training_setup(), read_json(folder.metrics))


def _open_training_data(data_path: Path | None, stored: RunConfig | None) -> VQADataset:
    """Open the data that the user named or, failing that, the data of the run that is being resumed."""
    if data_path is None and stored is not None:
        return stored.data.open()
    return open_data(data_path)


def _new_config(folder: RunFolder, choices: dict[str, Any], data: VQADataset) -> RunConfig:
    """Give every setting of a new run its value. With `--init-from`, the source run's settings are the defaults."""
    source_settings = None
    source_backbone = None
    if choices.get("init_from"):
        source = folder.source(choices["init_from"], choices.get("seed", GENERAL["seed"].default))
        source_config = source.read_config()
        source_settings = source_config.settings
        source_backbone = source.backbone
        if "memory" in source_config.given:
            # The user's choice about the retrieval head stays a choice, so that this run passes it on in its turn.
            choices = {"memory": source_settings.memory} | choices
    has_hub_encoder = bool(data.encoder and data.encoder.revision)
    return RunConfig(
        settings=resolve(choices, len(data.split("train")), source_settings, source_backbone, has_hub_encoder),
        given=choices,
        encoder=data.encoder,
        region_width=data.store.width if data.store else 0,
        data=DataSource.of(data),
        calibration_data=DataSource.of(data),
    )


def train_seeds(
    folder: RunFolder,
    seeds: Sequence[int],
    choices: Mapping[str, Any],
    data_path: Path | None,
    resume: bool,
    execution: Execution,
) -> list[ScoredRun]:
    """Train a run for each seed, in `folder`/seed-N, and return their metrics. The rest is as for `train_run`.

    Each seed's run has its own lock, so that several jobs can share the seeds.
    """
    seeds = [GENERAL["seed"].checked("seeds", seed) for seed in seeds]
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"--seeds needs one or more different numbers, got {seeds}")
    shared_choices, data_path = run_on_rank0(lambda: _shared_by_seeds(folder, choices, data_path, resume))
    runs = []
    with folder.left_as_found():
        for seed in seeds:
            seed_folder = folder.subfolder(f"seed-{seed}")
            runs.append(train_run(seed_folder, shared_choices | {"seed": seed}, data_path, resume, execution))
    return runs


def _shared_by_seeds(
    folder: RunFolder, choices: Mapping[str, Any], data_path: Path | None, resume: bool
) -> tuple[dict[str, Any], Path | None]:
    """Return the choices and the data path for every seed. Seeds that have yet to start take those of one that has."""
    runs = folder.seeds().values()
    holds_other_files = bool(contents(folder.path)) and not runs
    if folder.path.is_file() or folder.manifest.exists() or holds_other_files:
        raise InputError(f"{folder.path} is in use for something other than --seeds; choose another --out")
    if runs and not resume:
        raise InputError(f"{folder.path} already holds runs; choose another --out, or add --resume")

    choices = {name: value for name, value in choices.items() if name != "seed"}  # a config file may hold a seed
    started = [latest_stage(run) for run in runs if run.has_progress]
    if not started:
        return choices, data_path
    stored = started[0].read_config()
    data = _open_training_data(data_path, stored)
    shared_choices = stored.resumed(choices, data, folder.path).given | choices
    return shared_choices, Path(data.path) if data.path else None
