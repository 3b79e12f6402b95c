"""The TensorBoard log."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastvqa.utils.distributed import rank


@contextmanager
def tensorboard(folder: Path, history: list[dict[str, Any]]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields what logs an epoch. The log starts afresh from `history`, so a resumed run has each epoch once."""
    if rank() > 0:
        yield lambda epoch: None
        return
    # SummaryWriter would write in a thread, which prints a traceback of its own when the disk is full.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    def log(epoch: dict[str, Any]) -> None:
        event = Event(wall_time=time.time(), step=epoch["epoch"])
        for name in ("loss", "val_accuracy"):
            if epoch[name] is not None:
                event.summary.value.add(tag=name, simple_value=epoch[name])
        writer.write(event.SerializeToString())
        writer.flush()

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time_ns()}").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for epoch in history:
            log(epoch)
        yield log
