"""A training run from start to finish: build, check, train, fit on val, evaluate, report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import fastvqa_kernels as fk
from fastvqa import evaluation, fitting, loop
from fastvqa.console import say
from fastvqa.data.folder import Data
from fastvqa.data.loader import Loader, Plan
from fastvqa.data.question import Question
from fastvqa.data.sources import image_source
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.distributed import on_first, world
from fastvqa.ensemble import Ensemble
from fastvqa.errors import InputError
from fastvqa.files import read_json, write_json
from fastvqa.hardware import DTYPES, choose_precision
from fastvqa.models import Spec
from fastvqa.optimiser import Optimiser
from fastvqa.report import write_report
from fastvqa.run_folder import Record, RunFolder
from fastvqa.selfcheck import check_first_batch
from fastvqa.settings import resolve
from fastvqa.step import Step
from fastvqa.trained import Trained, require_named

_WATCHED = 2000  # val questions behind the accuracy curve
_CHECKED = 16  # rows of the first-batch check when the backbone may be too large for a whole batch in float32


def run(
    given: dict[str, Any],
    data_path: Path | None,
    folder: RunFolder,
    device: torch.device,
    compiled: bool | None = None,
    save_every: float = 300,
) -> dict[str, Any]:
    """Does whatever `folder` still lacks, and returns its metrics. The caller has claimed the folder."""
    before: Record | None = on_first(lambda: folder.read_record() if folder.manifest.exists() else None)
    data = evaluation.open_data(data_path, before)
    if before and "backbone" not in given:
        require_named(before, folder, None)
    if before and on_first(lambda: folder.has_progress):
        before.refuse_changes(given, data, folder.path)
        record = replace(before, data_name=data.name, data_path=data.path)  # the folder may have moved
        if on_first(folder.metrics.exists):
            say(f"{folder.path} is already finished")
            return read_json(folder.metrics)
    else:
        given = (before.given if before else {}) | given
        record = Record.of(resolve(given, len(data.split("train"))), given, data)
    if not on_first(folder.model.exists):
        _train(record, data, folder, device, compiled, save_every)

    # The figures come from the saved model, so they are the ones that `fastvqa.evaluate` gives.
    trained = Trained.load(folder, device, record.settings.backbone)
    splits = evaluation.scored_splits(record, data)
    outcomes = evaluation.answer_splits(trained, splits, data.store, trained.source(data.store))
    figures = evaluation.figures(trained, data, outcomes)

    def finish() -> None:
        write_report(folder.report, trained, outcomes, figures)
        folder.checkpoint.unlink(missing_ok=True)
        write_json(folder.metrics, figures)

    on_first(finish)
    return figures


def _train(
    record: Record, data: Data, folder: RunFolder, device: torch.device, compiled: bool | None, save_every: float
) -> None:
    settings = record.settings
    train, val = data.train_and_val(settings.holdout)
    vocabulary = Vocabulary.build(train, data.openings, settings.min_answer_count)
    model = Ensemble(Spec(settings, vocabulary.words, record.region_width), vocabulary.counts(train)).to(device)
    backbone, backend = model.members[0].backbone, fk.backend_for(model.counts)
    if settings.rank > (full := max(min(head.weight.shape) for head in model.heads())):
        raise InputError(f"--rank {settings.rank} is above the last layer's full rank of {full}")
    source = image_source(data.store, backbone, device)

    def load(questions: Sequence[Question]) -> Loader:
        return Loader(questions, vocabulary, backbone, data.store, source, device)

    precision = choose_precision(settings.precision, device)
    dtype = DTYPES[precision]
    compiled = device.type == "cuda" and backbone.capturable if compiled is None else compiled
    plan = Plan(load(train), settings, dtype, static=compiled)
    step = Step(model, Optimiser(model, plan.steps, loss_scaling=precision == "fp16"), dtype, compiled)
    held = "" if "val" in data.sizes else ", held out by image"
    say(
        f"{data.name} data: {len(train):,} training questions, {len(val):,} for val{held}, "
        f"{len(vocabulary.answers):,} answers"
    )
    say(
        f"{settings.method} on {settings.backbone}, preset {settings.preset}; back end {backend}, {precision}"
        + (", compiled" if compiled else "")
        + (f", {world()} processes" if world() > 1 else "")
    )

    first = plan.epoch(0)[0]
    parts = plan.parts(first)
    if backend != "reference":
        batch = parts[0].batch if backbone.capturable else plan.loader.batch(first[:_CHECKED], dtype)
        say(
            "first batch against plain PyTorch: loss differs by {:.0e}, gradient by {:.0e}".format(
                *check_first_batch(model, batch, dtype)
            )
        )
    step.warm_up(parts)
    del parts
    if on_first(folder.checkpoint.exists):
        progress = loop.load_checkpoint(folder.checkpoint, step)
        say(f"resuming at step {progress.step:,} of {plan.steps:,}")
    else:
        progress = loop.Progress()
    on_first(lambda: folder.start(record, vocabulary))

    watched = load(fitting.sample(val, _WATCHED))
    with loop.tensorboard(folder.tensorboard, progress.history) as log:
        loop.train(
            step,
            plan,
            progress,
            folder.checkpoint,
            save_every,
            lambda: fitting.accuracy(model, watched, vocabulary),
            log,
        )
    training = {
        "backend": backend,
        "precision": precision,
        "steps": progress.step,
        "skipped_steps": progress.step - progress.updates,
        "train_seconds": progress.seconds,
    }
    del step, plan
    model.zero_grad()
    on_first(lambda: fitting.fit(model, record, vocabulary, val, load, training, progress.history).save(folder))
