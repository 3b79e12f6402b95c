"""Fits a finished run afresh, without training: another calibration, another rank, or other labelled questions."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastvqa.data.folder import VQADataset
from fastvqa.data.opening import open_data
from fastvqa.data.question import Question
from fastvqa.inference import evaluation
from fastvqa.inference.trained import TrainedModel
from fastvqa.run_folder import Record, RunFolder
from fastvqa.settings import ENSEMBLE, ENSEMBLE_METHOD, GENERAL
from fastvqa.training.finishing import finish
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_tensors


def recalibrate(
    run: RunFolder,
    out: RunFolder,
    device: torch.device,
    *,
    data_path: Path | None = None,
    split: str | None = None,
    calibration: str | None = None,
    rank: int | None = None,  # 0 chooses it afresh, and None keeps the run's
    named: Sequence[str | None] = (),
) -> dict[str, Any]:
    """Writes a new run to `out`, and returns its metrics. `run` is only read."""
    if out.has_progress or out.manifest.exists():
        raise InputError(f"{out.path} already holds a run; choose another --out")
    trained = TrainedModel.load(run, device, *named, dense=rank is not None)
    data = open_data(data_path, trained.data_path)
    if split is None and data_path is None and trained.fitted.recalibration:
        split = trained.fitted.recalibration["split"]
    split = split or _default_split(trained.record, data)
    val = evaluation.scored_splits(trained.record, data, [split])[split]
    _refuse_training_questions(trained.record, data, split, val)
    with out.claimed(resume=False):
        log(f"calibrating on the {len(val):,} questions of the {split} split of {data.name} data")
        refitted = refit(trained, data, val, calibration, rank, out.path)
        if rank is None and run.heads.exists():
            refitted.dense_heads = read_tensors(run.heads)[0]
        refitted.fitted.recalibration = {"name": data.name, "path": data.path, "split": split}
        out.start(refitted.record, refitted.vocabulary)
        refitted.save(out)
        return finish(out, refitted.record, data, device)


def refit(
    trained: TrainedModel,
    data: VQADataset,
    val: Sequence[Question],
    calibration: str | None = None,
    rank: int | None = None,
    scratch: Path | None = None,
) -> TrainedModel:
    """`trained` gives up its model to the result."""
    record, model = trained.record, trained.model
    # A calibration that the user never chose was the default of its day, and gives way to today's.
    choices = {} if calibration is None else {"calibration": GENERAL["calibration"].checked("calibration", calibration)}
    if rank is not None:
        if not record.settings.is_ensemble:
            raise InputError(
                f"--rank applies only to --method {ENSEMBLE_METHOD}, and this run is {record.settings.method}"
            )
        choices |= {"rank": ENSEMBLE["rank"].checked("rank", rank), "rank_ratio": 0.0, "factorise": True}
        _refuse_lost_rank(trained, rank)
    kind = record.given.get("calibration", GENERAL["calibration"].default)
    model.settings = record.settings.replace(**{"calibration": kind} | choices)
    record = replace(record, settings=model.settings, given=record.given | choices)
    is_own_data = data.fingerprint == record.data_fingerprint
    train, own_val = data.train_and_val(record.settings.holdout) if is_own_data else ([], [])
    is_own_val = list(val) == own_val
    return TrainedModel.fit(
        model,
        record,
        trained.vocabulary,
        trained.fitted,
        val,
        evaluation.store_for(trained, data),
        factorise=rank is not None,
        train=train,
        held_out="val" not in data.sizes and is_own_val,
        may_be_shifted=not is_own_val,
        scratch=scratch,
    )


def _refuse_lost_rank(trained: TrainedModel, rank: int) -> None:
    """A factorised run of format 1 did not keep its heads as they were trained."""
    kept = trained.fitted.rank
    if (
        kept
        and kept < max(min(len(head.u), head.v.shape[1]) for head in trained.model.heads())
        and not 0 < rank <= kept
    ):
        raise InputError(f"this run kept its last layers only at rank {kept}, so --rank must be from 1 to {kept}")


def _default_split(record: Record, data: VQADataset) -> str:
    """Val or, for other data that has none, its train split, which is what `prepare` calls a single table."""
    if "val" in data.answered or data.fingerprint == record.data_fingerprint:
        return "val"
    if "train" in data.answered:
        return "train"
    if not data.answered:
        raise InputError(f"no split of {data.name} has answers, and calibration needs them")
    raise InputError(f"{data.name} has no val; say with --split which to calibrate on: {', '.join(data.answered)}")


def _identities(questions: Sequence[Question], data: VQADataset) -> list[Hashable]:
    """The same for the same question in any prepared folder. Without pictures, only its id tells it from its like."""
    store = data.store

    def picture(question: Question) -> Hashable:
        return (store.entries[store.rows[question.image]].crc32 or question.image) if store else question.id

    return [(picture(q), q.text, q.answers) for q in questions]


def _refuse_training_questions(record: Record, data: VQADataset, split: str, val: Sequence[Question]) -> None:
    """A model is right about its training questions far more often than about new ones."""
    if data.fingerprint == record.data_fingerprint:
        repeats = len(val) if split == "train" else 0
    else:
        try:
            source = open_data(None, record.data_path)
        except InputError:
            log("the run's training data is gone, so nothing checks that these questions are new to the model")
            return
        trained_on = set(_identities(evaluation.named_split(record, source, "train"), source))
        repeats = sum(identity in trained_on for identity in _identities(val, data))
    message = f"the model was trained on {repeats:,} of the {len(val):,} questions in the {split} split of {data.name}"
    if 2 * repeats > len(val):
        raise InputError(f"{message}, so they cannot show how often it is right; calibrate on new questions")
    if repeats:
        log(f"{message}; the confidence holds only where questions repeat training's as often")
