"""The training loop. Between two log lines or checkpoints, the host never waits for the device."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from fastvqa.engine.checkpoint import Checkpointer, Progress
from fastvqa.engine.device import synchronize
from fastvqa.engine.optimiser import Optimiser
from fastvqa.engine.sampler import BatchSampler
from fastvqa.engine.step import Step
from fastvqa.utils.distributed import any_rank, rank, world_size
from fastvqa.utils.errors import InputError, Stopped

MAX_SKIPS = 25  # in a row; enough for the loss scale to fall from its start to below 1
_VOTE_EVERY = 16  # steps between the times that several processes ask each other whether to save


def train(
    step: Step,
    progress: Progress,
    checkpointer: Checkpointer,
    save_every: float,
    validate: Callable[[], float],
    log_epoch: Callable[[dict[str, Any]], None],
) -> None:
    """Goes on from `progress` to the last step. SIGINT and SIGTERM save a checkpoint and raise `Stopped`."""
    sampler, clock = step.batches.sampler, _Clock(step, progress)
    epochs = sampler.settings.epochs

    def is_time_to_save() -> bool:
        voting = world_size() == 1 or progress.step % _VOTE_EVERY == 0
        return voting and any_rank(bool(signals) or clock.seconds() >= save_every)[0]

    def save_and_stop_if_asked() -> None:
        (stop,) = any_rank(bool(signals))
        checkpointer.save(progress, wait=stop or progress.step == sampler.steps)
        if stop:
            message = f"stopped and saved at step {progress.step:,} of {sampler.steps:,}; --resume goes on"
            raise Stopped(signals[0] if signals else signal.SIGTERM, message)

    with _progress_bar(sampler, progress.step) as bar, _deferred_signals() as signals:
        for epoch in range(progress.step // sampler.steps_per_epoch, epochs):
            bar.set_description(f"epoch {epoch + 1}/{epochs}", refresh=False)
            step.model.train()
            clock.start()
            batches = sampler.epoch(epoch)[progress.step % sampler.steps_per_epoch :]
            step.batches.queue(batches)
            for indices in batches:
                step(indices, progress.step)
                progress.step += 1
                bar.update(len(indices))

                # A checkpoint within the epoch
                if indices is not batches[-1] and is_time_to_save():
                    clock.stop()
                    _check_skips(step.optimiser)
                    save_and_stop_if_asked()
                    clock.start()

            # The epoch's log line and its checkpoint
            clock.stop()
            _check_skips(step.optimiser)
            _close_epoch(step.optimiser, progress, validate())
            log_epoch(progress.history[-1])
            bar.set_postfix(loss=progress.history[-1]["loss"], refresh=False)
            save_and_stop_if_asked()
    if signals:
        raise Stopped(signals[0], "stopped and saved after the last step; --resume goes on")


class _Clock:
    """Adds to `progress.seconds`."""

    def __init__(self, step: Step, progress: Progress) -> None:
        self.device, self.progress, self.started = step.device, progress, 0.0

    def start(self) -> None:
        self.started = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def stop(self) -> None:
        synchronize(self.device)
        self.progress.seconds += self.seconds()


def _progress_bar(sampler: BatchSampler, step: int) -> tqdm:
    epochs, steps = divmod(step, sampler.steps_per_epoch)
    return tqdm(
        initial=epochs * len(sampler.rows) + steps * sampler.batch_size,
        total=sampler.settings.epochs * len(sampler.rows),
        unit=" samples",
        unit_scale=True,
        mininterval=0.5 if sys.stderr.isatty() else 10,  # a log file keeps every line
        disable=rank() > 0,
    )


def _close_epoch(optimiser: Optimiser, progress: Progress, val_accuracy: float) -> None:
    updates, loss_sum = int(optimiser.counters["updates"]), optimiser.counters["loss_sum"]
    loss = loss_sum.item() / (updates - progress.updates) if updates > progress.updates else None
    progress.history.append({"epoch": len(progress.history) + 1, "loss": loss, "val_accuracy": val_accuracy})
    progress.updates = updates
    loss_sum.zero_()


def _check_skips(optimiser: Optimiser) -> None:
    counts = {name: int(optimiser.counters[name]) for name in ("step", "updates", "longest_streak", "bad_losses")}
    if counts["longest_streak"] >= MAX_SKIPS or (counts["step"] == optimiser.steps and not counts["updates"]):
        cause = "the loss" if counts["bad_losses"] else "the gradient"
        raise InputError(
            f"training stopped at step {counts['step']:,}: {cause} was not finite in {counts['longest_streak']} steps "
            "in a row. Try a lower --lr, or --precision fp32"
        )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in handled}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
