"""The TensorBoard log."""

import shutil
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
