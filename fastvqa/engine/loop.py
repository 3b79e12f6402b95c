"""The training loop. Between two log lines or checkpoints, the host never waits for the device."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from fastvqa.engine.checkpoint import Checkpointer, Progress
from fastvqa.engine.device import synchronize
from fastvqa.engine.optimiser import Optimiser
from fastvqa.engine.sampler import BatchSampler
from fastvqa.engine.step import Step
from fastvqa.utils.distributed import any_rank, rank, world_size
from fastvqa.utils.errors import InputError, Stopped

MAX_SKIPS = 25  # skipped updates in a row; enough for the loss scale to fall from its start to below 1
_VOTE_EVERY = 16  # steps between the times that several processes ask each other whether to save


def train(
    step: Step,
    progress: Progress,
    checkpointer: Checkpointer | None,
    save_every: float,
    validate: Callable[[], float],
    log_epoch: Callable[[dict[str, Any]], None],
) -> None:
    """Train from `progress` to the last step, and keep `progress` up to date.

    Args:
        step: Trains on one batch.
        progress: Where to start, which may be within an epoch.
        checkpointer: Saves after each epoch and on SIGINT or SIGTERM. With None, signals have their usual effect.
        save_every: The seconds between checkpoints within an epoch.
        validate: Returns the accuracy on val. It is called after each epoch.
        log_epoch: Is given each new entry of `progress.history`.

    Raises:
        Stopped: If a signal arrived. The checkpoint has been written by then.
        InputError: If the loss or the gradient stays non-finite.
    """
    sampler = step.batches.sampler
    epochs = sampler.settings.epochs
    clock = _Clock(step.device, progress)

    with _progress_bar(sampler, progress.step) as bar, _deferred_signals(checkpointer is not None) as signals:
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
                is_last = indices is batches[-1]
                if not is_last and _processes_agree(progress.step, bool(signals) or clock.seconds() >= save_every):
                    clock.stop()
                    _check_skips(step.optimiser)
                    _save_and_stop_if_asked(checkpointer, progress, sampler.steps, signals)
                    clock.start()

            # The epoch's log line and its checkpoint
            clock.stop()
            _check_skips(step.optimiser)
            _record_epoch(step.optimiser, progress, validate())
            log_epoch(progress.history[-1])
            bar.set_postfix(loss=progress.history[-1]["loss"], refresh=False)
            _save_and_stop_if_asked(checkpointer, progress, sampler.steps, signals)
    if signals:
        raise Stopped(signals[0], "stopped and saved after the last step; --resume goes on")


class _Clock:
    """A stopwatch that adds what it measures to `progress.seconds`."""

    def __init__(self, device: torch.device, progress: Progress) -> None:
        self._device = device
        self._progress = progress
        self._started = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def seconds(self) -> float:
        """Return the time since `start`."""
        return time.perf_counter() - self._started

    def stop(self) -> None:
        """Wait for the device to finish its work, and count the time since `start`."""
        synchronize(self._device)
        self._progress.seconds += self.seconds()


def _processes_agree(step: int, wants_to_save: bool) -> bool:
    """Return whether all processes save now, which they do if any wants to. Several vote only now and then."""
    if world_size() > 1 and step % _VOTE_EVERY:
        return False
    return any_rank(wants_to_save)[0]


def _save_and_stop_if_asked(
    checkpointer: Checkpointer | None, progress: Progress, total_steps: int, signals: list[int]
) -> None:
    """Save a checkpoint, and raise `Stopped` if any process has had a signal."""
    if checkpointer is None:
        return
    (must_stop,) = any_rank(bool(signals))
    checkpointer.save(progress, wait=must_stop or progress.step == total_steps)
    if must_stop:
        number = signals[0] if signals else signal.SIGTERM  # the signal may have reached only another process
        raise Stopped(number, f"stopped and saved at step {progress.step:,} of {total_steps:,}; --resume goes on")


def _progress_bar(sampler: BatchSampler, steps_done: int) -> tqdm:
    """Return a bar that counts questions over the whole run. Only the first process shows it."""
    epochs_done, steps_into_epoch = divmod(steps_done, sampler.steps_per_epoch)
    return tqdm(
        initial=epochs_done * len(sampler.rows) + steps_into_epoch * sampler.batch_size,
        total=sampler.settings.epochs * len(sampler.rows),
        unit=" samples",
        unit_scale=True,
        mininterval=0.5 if sys.stderr.isatty() else 10,  # a log file keeps every line
        disable=rank() > 0,
    )


def _record_epoch(optimiser: Optimiser, progress: Progress, val_accuracy: float) -> None:
    """Append the finished epoch to the history, and start the sum of losses afresh."""
    loss_sum = optimiser.counters["loss_sum"]
    total_updates = int(optimiser.counters["updates"])
    updates_in_epoch = total_updates - progress.updates
    mean_loss = None
    if updates_in_epoch > 0:
        mean_loss = loss_sum.item() / updates_in_epoch
    progress.history.append({"epoch": len(progress.history) + 1, "loss": mean_loss, "val_accuracy": val_accuracy})
    progress.updates = total_updates
    loss_sum.zero_()


def _check_skips(optimiser: Optimiser) -> None:
    """Raise `InputError` if training has diverged. The optimiser skips an update that is not finite, and counts it."""
    counts = {name: int(optimiser.counters[name]) for name in ("step", "updates", "longest_streak", "bad_losses")}
    skipped_too_many = counts["longest_streak"] >= MAX_SKIPS
    skipped_all = counts["step"] == optimiser.steps and not counts["updates"]
    if skipped_too_many or skipped_all:
        cause = "the loss" if counts["bad_losses"] else "the gradient"
        raise InputError(
            f"training stopped at step {counts['step']:,}: {cause} was not finite in {counts['longest_streak']} steps "
            "in a row. Try a lower --lr, or --precision fp32"
        )


@contextmanager
def _deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Catch SIGINT and SIGTERM, and yield the list to which their numbers are added as they arrive."""
    caught: list[int] = []
    previous_handlers = {}
    if enabled and threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, lambda received, _: caught.append(received))
    try:
        yield caught
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
