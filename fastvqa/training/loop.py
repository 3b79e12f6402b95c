"""The training loop, with its checkpoints."""

import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastvqa.methods.ensemble import derive_seed
from fastvqa.training.optimiser import Optimiser
from fastvqa.training.sampler import BatchSampler, prefetched
from fastvqa.training.step import Step
from fastvqa.utils.device import reseed, wait
from fastvqa.utils.distributed import anyone, rank, run_on_rank0
from fastvqa.utils.errors import InputError, Stopped
from fastvqa.utils.files import read_tensors, reading, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors, under, within

MAX_SKIPS = 25  # in a row; enough for the loss scale to fall from its start to below 1
_LOOK_EVERY = 50  # steps between reads of the device's counters


@dataclass
class Progress:
    """With the weights and the optimiser, all that a run needs to go on: order and noise follow from `step`."""

    step: int = 0
    seconds: float = 0.0  # of loading batches and stepping
    updates: int = 0  # steps that were not skipped, up to the last whole epoch
    history: list[dict[str, Any]] = field(default_factory=list)


def save_checkpoint(path: Path, step: Step, progress: Progress) -> None:
    tensors = under("model", named_tensors(step.model, frozen=False)) | under("optimiser", step.optimiser.state())
    run_on_rank0(lambda: write_tensors(path, tensors, asdict(progress)))


def load_checkpoint(path: Path, step: Step) -> Progress:
    tensors, notes = read_tensors(path)
    copy_into(named_tensors(step.model, frozen=False), within("model", tensors), path)
    with reading(path):
        step.optimiser.restore(within("optimiser", tensors))
        return Progress(**notes)


def train(
    step: Step,
    plan: BatchSampler,
    progress: Progress,
    checkpoint: Path,
    save_every: float,
    validate: Callable[[], float],
    log: Callable[[dict[str, Any]], None],
) -> None:
    """Goes on from `progress` to the last step. SIGINT and SIGTERM save a checkpoint and raise `Stopped`."""
    device, questions = step.device, len(plan.rows)
    first_epoch, done = divmod(progress.step, plan.steps_per_epoch)
    start, total = first_epoch * questions + done * plan.batch_size, plan.settings.epochs * questions
    pause = 0.5 if sys.stderr.isatty() else 10  # a log file keeps every line
    bar = tqdm(initial=start, total=total, unit=" samples", unit_scale=True, mininterval=pause, disable=rank() > 0)
    with bar, _deferred_signals() as caught:
        for epoch in range(first_epoch, plan.settings.epochs):
            bar.set_description(f"epoch {epoch + 1}/{plan.settings.epochs}", refresh=False)
            step.model.train()
            batches = plan.epoch(epoch)[progress.step % plan.steps_per_epoch :]
            since = time.perf_counter()
            for rows, parts in zip(batches, prefetched(plan.parts, batches, device), strict=True):
                reseed(derive_seed(plan.settings.seed, progress.step, rank(), 1), device)
                step(parts)
                progress.step += 1
                bar.update(len(rows))
                stop, due = anyone(bool(caught), time.perf_counter() - since >= save_every)
                ended = rows is batches[-1]
                if stop or due or ended or progress.step % _LOOK_EVERY == 0:
                    _check_skips(step.optimiser)
                if stop or due or ended:
                    wait(device)
                    progress.seconds += time.perf_counter() - since
                    if ended:
                        _close_epoch(step.optimiser, progress, validate())
                    save_checkpoint(checkpoint, step, progress)
                    since = time.perf_counter()
                if ended:
                    log(progress.history[-1])
                    bar.set_postfix(loss=progress.history[-1]["loss"], refresh=False)
                if stop:
                    message = f"stopped and saved at step {progress.step:,} of {plan.steps:,}; --resume goes on"
                    raise Stopped(caught[0] if caught else signal.SIGTERM, message)
    if caught:
        raise Stopped(caught[0], "stopped and saved after the last step; --resume goes on")


def _close_epoch(optimiser: Optimiser, progress: Progress, val_accuracy: float) -> None:
    updates, loss_sum = int(optimiser.counters["updates"]), optimiser.counters["loss_sum"]
    loss = loss_sum.item() / (updates - progress.updates) if updates > progress.updates else None
    progress.history.append({"epoch": len(progress.history) + 1, "loss": loss, "val_accuracy": val_accuracy})
    progress.updates = updates
    loss_sum.zero_()


def _check_skips(optimiser: Optimiser) -> None:
    found = {name: int(optimiser.counters[name]) for name in ("step", "updates", "longest_streak", "bad_losses")}
    if found["longest_streak"] >= MAX_SKIPS or (found["step"] == optimiser.steps and not found["updates"]):
        cause = "the loss" if found["bad_losses"] else "the gradient"
        raise InputError(
            f"training stopped at step {found['step']:,}: {cause} was not finite in {found['longest_streak']} steps "
            "in a row. Try a lower --lr, or --precision fp32"
        )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    before = {s: signal.signal(s, lambda number, _: caught.append(number)) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def tensorboard(folder: Path, history: list[dict[str, Any]]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields what logs an epoch. The log starts afresh from `history`, so a resumed run has each epoch once."""
    if rank() > 0:
        yield lambda epoch: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def log(epoch: dict[str, Any]) -> None:
        for name in ("loss", "val_accuracy"):
            if epoch[name] is not None:
                writer.add_scalar(name, epoch[name], epoch["epoch"])
        writer.flush()

    shutil.rmtree(folder, ignore_errors=True)
    with SummaryWriter(str(folder)) as writer:
        for epoch in history:
            log(epoch)
        yield log
