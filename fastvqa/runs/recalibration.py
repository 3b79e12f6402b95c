"""Fits a finished run afresh, without training: another calibration, another rank, or other labelled questions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastvqa.methods.glen_settings import ENSEMBLE
from fastvqa.runs.config import DataSource
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.finishing import finish_run
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.settings import ENSEMBLE_METHOD, GENERAL
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, read_tensors
from fastvqa.utils.outputs import atomic_directory


def recalibrate(
    folder: RunFolder,
    out: Path,
    device: torch.device,
    *,
    data_path: Path | None = None,
    split: str | None = None,
    calibration: str | None = None,
    rank: int | None = None,  # 0 chooses it afresh, and None keeps the run's
) -> dict[str, Any]:
    """Writes a new run to `out`, and returns its metrics. `folder` is only read."""
    if seeds := list(folder.seeds().values()):
        raise InputError(f"{folder.path} holds several seeds; calibrate each on its own, such as {seeds[0].path}")
    folder.refuse_if_exported()
    with atomic_directory(out, manifest=folder.manifest.name) as draft:
        trained = TrainedModel.load(folder, device, dense=rank is not None)
        run, new = Evaluator(trained, data_path), RunFolder(draft, folder.trusted)
        seen = training_fingerprints(folder, run.data)
        split = split or (_default_split(run) if data_path else trained.config.calibration_split)
        if trained.scorer.familiarity is None:
            _learn_familiarity(run)
        record = replace(trained.config, calibration_data=DataSource.of(run.data), calibration_split=split)
        # A calibration that the user never chose was the default of its day, and gives way to today's.
        record = replace(record, settings=record.settings.replace(calibration=GENERAL["calibration"].default))
        trained.config = record.with_choices(_choices(trained, calibration, rank))
        trained.model.settings = trained.config.settings

        log(f"calibrating on the {len(run.split(split)):,} questions of the {split} split of {run.data.name} data")
        had_memory = trained.model.memory is not None
        seen = run.fit(split, seen, factorise=rank is not None, scratch=draft)
        if had_memory and trained.model.memory is None:
            log("these questions speak against the memory, so the new run answers without it")
        for note in trained.fitted.notes:
            log(note)
        if rank is None and trained.fitted.rank and folder.heads.exists():
            trained.dense_heads = read_tensors(folder.heads)[0]
        new.start(trained.config, trained.vocabulary, seen)
        trained.save(new)
        finish_run(new, run.data, device)
        return read_json(new.metrics)


def _choices(trained: TrainedModel, calibration: str | None, rank: int | None) -> dict[str, Any]:
    settings, calibration = trained.config.settings, calibration or trained.config.given.get("calibration")
    choices = {"calibration": GENERAL["calibration"].checked("calibration", calibration)} if calibration else {}
    if rank is None:
        return choices
    if not settings.is_ensemble:
        raise InputError(f"--rank applies only to --method {ENSEMBLE_METHOD}, and this run is {settings.method}")
    kept = trained.fitted.rank  # set only if the heads as they were trained are lost
    if kept and not 0 < rank <= kept and any(kept < min(len(h.u), h.v.shape[1]) for h in trained.model.heads()):
        raise InputError(f"this run kept its last layers only at rank {kept}, so --rank must be from 1 to {kept}")
    return choices | {"rank": ENSEMBLE["rank"].checked("rank", rank), "rank_ratio": 0.0, "factorise": True}


def _default_split(run: Evaluator) -> str:
    """Val or, for other data that has none, its train split, which is what `prepare` calls a single table."""
    answered = run.data.answered
    if "val" in answered or run.is_training_data:
        return "val"
    if "train" in answered:
        return "train"
    if not answered:
        raise InputError(f"no split of {run.data.name} has answers, and calibration needs them")
    raise InputError(f"{run.data.name} has no val; say with --split which to calibrate on: {', '.join(answered)}")


def _learn_familiarity(run: Evaluator) -> None:
    """For a run that has none yet."""
    try:
        (run if run.is_training_data else Evaluator(run.trained, run.trained.config.data.open())).fit_ood_detector()
    except InputError as error:
        log(f"nothing will tell unfamiliar inputs from familiar ones, since {error}")
