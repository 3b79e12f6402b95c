"""Writes each epoch's loss and val accuracy to a TensorBoard log."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastvqa.utils.distributed import rank


@contextmanager
def tensorboard(folder: Path, history: list[dict[str, Any]]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Start a log in `folder`, and yield the function that adds an epoch to it. Only the first process writes.

    The folder is emptied, and the log begins with the epochs in `history`, so that a resumed run has each epoch once.
    An epoch is a dict with the keys `epoch`, `loss` and `val_accuracy`.
    """
    if rank() > 0:
        yield lambda epoch: None
        return
    # We write the records ourselves. SummaryWriter's thread would print a traceback of its own when the disk is full.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    def log_epoch(epoch: dict[str, Any]) -> None:
        event = Event(wall_time=time.time(), step=epoch["epoch"])
        for name in ("loss", "val_accuracy"):
            if epoch[name] is not None:  # an epoch in which every update was skipped has no loss
                event.summary.value.add(tag=name, simple_value=epoch[name])
        writer.write(event.SerializeToString())
        writer.flush()

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time_ns()}").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for epoch in history:
            log_epoch(epoch)
        yield log_epoch
