"""A training run from start to finish: build, check, train, fit on val, evaluate, report."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import fastvqa_kernels as fk
from fastvqa.confidence import fitting
from fastvqa.confidence.split import split_val
from fastvqa.data.collator import Collator
from fastvqa.data.folder import VQADataset
from fastvqa.data.opening import open_data
from fastvqa.data.question import Question, count_cut
from fastvqa.data.sources import feature_reader
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.inference.evaluation import check_boxes
from fastvqa.inference.trained import FitResults, TrainedModel
from fastvqa.methods.ensemble import VQAModel
from fastvqa.methods.running import accuracy
from fastvqa.models import Spec
from fastvqa.plugins import ROLES, resolve
from fastvqa.run_folder import Record, RunFolder
from fastvqa.training import loop
from fastvqa.training.batches import step_memory
from fastvqa.training.best_epoch import BestEpoch
from fastvqa.training.checkpoint import Checkpointer, Progress
from fastvqa.training.choice import choose_step, describe
from fastvqa.training.finishing import finish
from fastvqa.training.logs import tensorboard
from fastvqa.training.more_epochs import extend
from fastvqa.training.sampler import BatchSampler
from fastvqa.training.selfcheck import plain_pytorch
from fastvqa.training.warm_start import WarmStart, with_inherited
from fastvqa.utils.console import log
from fastvqa.utils.device import DTYPES, choose_precision
from fastvqa.utils.distributed import run_on_rank0, world_size
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json

_WATCHED = 5000  # val questions behind the accuracy curve


def run(
    choices: dict[str, Any],
    data_path: Path | None,
    folder: RunFolder,
    device: torch.device,
    compiled: bool | None = None,
    save_every: float = 300,
) -> dict[str, Any]:
    """Does whatever `folder` still lacks, and returns its metrics. The caller has claimed the folder."""
    named = [choices.get(role) for role in ROLES]
    before: Record | None = run_on_rank0(lambda: folder.read_record(*named) if folder.manifest.exists() else None)
    data = open_data(data_path, before.data_path if before else None)
    if before and run_on_rank0(lambda: folder.has_progress):
        before.refuse_changes(choices, data, folder.path)
        record = replace(before, data_name=data.name, data_path=data.path)  # the folder may have moved
        if choices.get("epochs", 0) > record.settings.epochs:
            record = run_on_rank0(lambda: extend(folder, record, choices["epochs"]))
        elif run_on_rank0(folder.metrics.exists):
            log(f"{folder.path} is already finished")
            return read_json(folder.metrics)
    else:
        choices = (before.given if before else {}) | choices
        settings = resolve(with_inherited(choices) if choices.get("init_from") else choices, len(data.split("train")))
        record = Record.of(settings, choices, data)
    with ExitStack() as rest_of_run:
        if not run_on_rank0(folder.model.exists):
            _train(record, data, folder, device, named, compiled, save_every, rest_of_run)
        return finish(folder, record, data, device)


def _build(
    record: Record, data: VQADataset, train: Sequence[Question], folder: RunFolder, named: Sequence[str | None]
) -> tuple[VQAModel, Vocabulary]:
    """The model as training starts, or one of the right shape for the folder's checkpoint."""
    settings, start, saved = record.settings, None, None
    if run_on_rank0(folder.checkpoint.exists):
        vocabulary, saved = folder.read_vocabulary(), folder.backbone if settings.init_from else None
    else:
        vocabulary = Vocabulary.build(train, data.openings, settings.min_answer_count)
        if settings.init_from:
            start = WarmStart(settings, data, named)
            vocabulary, saved = start.extend(vocabulary), start.folder.backbone
    model = VQAModel(Spec(settings, vocabulary.words, record.region_width, saved), vocabulary.counts(train))
    if start:
        start.copy_into(model)
    if settings.rank > (full := max(min(head.weight.shape) for head in model.heads())):
        raise InputError(f"--rank {settings.rank} is above the last layer's full rank of {full}")
    return model, vocabulary


def _train(
    record: Record,
    data: VQADataset,
    folder: RunFolder,
    device: torch.device,
    named: Sequence[str | None],
    compiled: bool | None,
    save_every: float,
    rest_of_run: ExitStack,
) -> None:
    settings = record.settings
    train, val = data.train_and_val(settings.holdout)
    model, vocabulary = _build(record, data, train, folder, named)
    backbone = model.to(device).members[0].backbone
    precision = choose_precision(settings.precision, device)

    def load(questions: Sequence[Question], reused: bool = False, dtype: torch.dtype = torch.float32) -> Collator:
        may_keep = reused and (backbone.has_fixed_pixels or not backbone.reads_pixels)
        images = {question.image for question in questions} if may_keep else ()
        pixels = backbone.pixels if backbone.reads_pixels else None
        reader = feature_reader(data.store, pixels, device, images, dtype, step_memory(model, data.store))
        collator = Collator(questions, vocabulary, backbone.tokenise, data.store, reader, device)
        return backbone.precompute(collator, lasting=data.path is not None)

    held = "" if "val" in data.sizes else ", held out by image"
    log(
        f"{data.name} data: {len(train):,} training questions, {len(val):,} for val{held}, "
        f"{len(vocabulary.answers):,} answers"
    )
    if backbone.reads_boxes and not folder.has_progress:  # a run begun without them may finish
        check_boxes(settings.backbone, data)
    if cut := count_cut(train, settings.max_words):
        log(
            f"{cut:,} of {len(train):,} training questions have more than {settings.max_words} words, "
            "and are cut short; --max-words keeps more"
        )
    sampler = BatchSampler(load(train, reused=True, dtype=DTYPES[precision]), settings)
    if not settings.init_from:  # the source's weights go with the source's buffers
        for member in model.members:
            member.backbone.fit_inputs(sampler.collator)
    step, backend = choose_step(model, sampler, DTYPES[precision], compiled)
    if backend != fk.backend_for(model.counts):  # kernels that failed the check must not evaluate either
        rest_of_run.enter_context(plain_pytorch())
    log(
        f"{settings.method} on {settings.backbone}, preset {settings.preset}; back end {backend}, {precision}, "
        f"{describe(step)} step"
        + (", compiled" if step.compiled else "")
        + (f", {world_size()} processes" if world_size() > 1 else "")
    )

    # Only the fitting part of val may choose an epoch, since the rest tests the thresholds of risk.
    watched = load(fitting.sample(split_val(val)[0] if settings.keep == "best" else val, _WATCHED), reused=True)
    best = BestEpoch(model, folder.best, len(watched.questions)) if settings.keep == "best" else None

    def validate() -> float:
        score = accuracy(model, watched, vocabulary)
        if best:
            best.offer(len(progress.history) + 1, score)
        return score

    with closing(step), Checkpointer(folder.checkpoint, step) as checkpointer:
        if run_on_rank0(folder.checkpoint.exists):
            progress = checkpointer.load()
            log(f"resuming at step {progress.step:,} of {sampler.steps:,}")
        else:
            progress = Progress()
            run_on_rank0(lambda: folder.best.unlink(missing_ok=True))
        run_on_rank0(lambda: folder.start(record, vocabulary))
        if settings.init_from:  # so that resuming does not need the source
            run_on_rank0(lambda: backbone.save(folder.backbone))
        with tensorboard(folder.tensorboard, progress.history) as log_epoch:
            loop.train(step, progress, checkpointer, save_every, validate, log_epoch)
    training = {
        "backend": backend,
        "precision": precision,
        "step": describe(step),
        "kept_epoch": best.restore() if best else settings.epochs,
        "steps": progress.step,
        "skipped_steps": progress.step - progress.updates,
        "train_seconds": progress.seconds,
    }
    del step, sampler, checkpointer
    model.zero_grad()

    def fit_on_val() -> None:
        results = FitResults(training, progress.history)
        trained = TrainedModel.fit(
            model,
            record,
            vocabulary,
            results,
            val,
            data.store,
            factorise=settings.factorise,
            train=train,
            held_out="val" not in data.sizes,
            scratch=folder.path,
        )
        trained.save(folder)

    run_on_rank0(fit_on_val)
