"""Makes a new run from a finished one without training: with another calibration, rank, or labelled questions.

The rank is that to which GLEN factorises the last layers of its members.
"""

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
from fastvqa.utils.console import log, warn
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
    rank: int | None = None,
) -> dict[str, Any]:
    """Calibrate the run in `folder` again, write the result to `out` as a new run, and return its metrics.

    Args:
        folder: A finished run, which is only read.
        out: The new run's folder, which appears only once it is whole.
        device: Where the model runs.
        data_path: Prepared data to calibrate on. None is the data on which the run was last calibrated.
        split: A labelled split of that data. None is the run's last one or, with `data_path`, val or else train.
        calibration: The kind of calibration. None is the one that the user chose for the run, or else the default.
        rank: The rank of the last layers. 0 chooses it afresh, and None keeps the run's.
    """
    seeds = list(folder.seeds().values())
    if seeds:
        raise InputError(f"{folder.path} holds several seeds; calibrate each on its own, such as {seeds[0].path}")
    folder.refuse_if_exported()
    changes_rank = rank is not None
    with atomic_directory(out, manifest=folder.manifest.name) as draft:
        trained = TrainedModel.load(folder, device, dense=changes_rank)
        evaluator = Evaluator(trained, data_path)
        data = evaluator.data
        fingerprints = training_fingerprints(folder, data)
        if not split:
            split = _default_split(evaluator) if data_path else trained.config.calibration_split
        detector = trained.scorer.familiarity
        if detector is None or not detector.tests_meaning:
            _add_ood_detector(evaluator)
        _update_config(trained, DataSource.of(data), split, calibration, rank)

        log(f"calibrating on the {len(evaluator.split(split)):,} questions of the {split} split of {data.name} data")
        if trained.fitted.cross_validation:
            log("the new run has no cross-validation, so these questions alone fit its confidence")
        had_retrieval_head = trained.model.memory is not None
        fingerprints = evaluator.fit(split, fingerprints, factorise=changes_rank, scratch=draft)
        if had_retrieval_head and trained.model.memory is None:
            log("the retrieval head does not help on these questions, so the new run answers without it")
        for note in trained.fitted.notes:
            warn(note)

        if not changes_rank and trained.fitted.rank and folder.heads.exists():
            trained.dense_heads, _ = read_tensors(folder.heads)  # so that the new run can take another rank later
        new_folder = RunFolder(draft, folder.trusted)
        new_folder.start(trained.config, trained.vocabulary, fingerprints)
        trained.save(new_folder)
        finish_run(new_folder, data, device)
        return read_json(new_folder.metrics)


def _update_config(
    trained: TrainedModel, data: DataSource, split: str, calibration: str | None, rank: int | None
) -> None:
    """Give `trained` the config of the new run. `calibration` and `rank` are None unless the user has chosen them."""
    choices: dict[str, Any] = {}
    calibration = calibration or trained.config.given.get("calibration")
    if calibration:
        choices["calibration"] = GENERAL["calibration"].checked("calibration", calibration)
    if rank is not None:
        _check_rank(trained, rank)
        choices |= {"rank": ENSEMBLE["rank"].checked("rank", rank), "rank_ratio": 0.0, "factorise": True}
    # A calibration that the user never chose was the default of its day, and gives way to today's.
    settings = trained.config.settings.replace(calibration=GENERAL["calibration"].default)
    config = replace(trained.config, settings=settings, calibration_data=data, calibration_split=split)
    trained.config = config.with_choices(choices)
    trained.model.settings = trained.config.settings


def _check_rank(trained: TrainedModel, rank: int) -> None:
    """Raise `InputError` unless the run's last layers can be factorised to `rank`."""
    settings = trained.config.settings
    if not settings.is_ensemble:
        raise InputError(f"--rank applies only to --method {ENSEMBLE_METHOD}, and this run is {settings.method}")
    kept_rank = trained.fitted.rank
    if not kept_rank:  # the layers were loaded as they were trained
        return
    was_truncated = any(kept_rank < min(head.u.shape[0], head.v.shape[1]) for head in trained.model.heads())
    if was_truncated and not 0 < rank <= kept_rank:
        raise InputError(
            f"this run kept its last layers only at rank {kept_rank}, so --rank must be from 1 to {kept_rank}"
        )


def _default_split(evaluator: Evaluator) -> str:
    """Return val or, for other data that has none, train, which is what `prepare` calls a single table."""
    name = evaluator.data.name
    labelled = evaluator.data.answered
    if "val" in labelled or evaluator.is_training_data:
        return "val"
    if "train" in labelled:
        return "train"
    if not labelled:
        raise InputError(f"no split of {name} has answers, and calibration needs them")
    raise InputError(f"{name} has no val; say with --split which to calibrate on: {', '.join(labelled)}")


def _add_ood_detector(evaluator: Evaluator) -> None:
    """Give today's out-of-distribution detector to a run that lacks it, if its training data can still be opened."""
    undetected = (
        "negations and false premises" if evaluator.trained.scorer.familiarity else "out-of-distribution inputs"
    )
    try:
        if not evaluator.is_training_data:
            evaluator = Evaluator(evaluator.trained, evaluator.trained.config.data.open())
        evaluator.fit_ood_detector()
    except InputError as error:
        warn(f"the new run will not detect {undetected}, since {error}")
