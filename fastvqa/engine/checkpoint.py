"""Checkpoints, which a thread writes while training goes on."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastvqa.engine.step import Step
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.files import read_tensors, reading, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors, under, within

# Maps an optimiser's state as it was stored, and the names that today's optimiser needs, to a state with those names.
StateUpgrade = Callable[[dict[str, Tensor], Iterable[str]], dict[str, Tensor]]


@dataclass
class Progress:
    """With the weights and the optimiser, all that a run needs to go on: order and noise follow from `step`."""

    step: int = 0
    seconds: float = 0.0  # of loading batches and stepping
    updates: int = 0  # steps that were not skipped, up to the last whole epoch
    history: list[dict[str, Any]] = field(default_factory=list)


class Checkpointer(ThreadPoolExecutor):
    """Leaving its `with` block waits for the write in progress."""

    def __init__(self, path: Path, step: Step) -> None:
        super().__init__(1)
        self.path, self.step = path, step
        self._writing: Future[None] | None = None

    def _weights(self) -> dict[str, Tensor]:
        """Frozen ones are left out where the backbone can load them again, which it cannot after --init-from."""
        return named_tensors(self.step.model, frozen=bool(self.step.model.settings.init_from))

    def load(self, upgrade: StateUpgrade | None = None) -> Progress:
        """Restore the weights and the optimiser, and return how far training had come.

        `upgrade` adapts the optimiser's state, for a checkpoint that an earlier release may have written.
        """
        tensors, notes = read_tensors(self.path)
        copy_into(self._weights(), within("model", tensors), self.path)
        with reading(self.path):
            optimiser = self.step.optimiser
            state = within("optimiser", tensors)
            if upgrade is not None:
                state = upgrade(state, optimiser.state())
            optimiser.restore(state)
            return Progress(**notes)

    def save(self, progress: Progress, wait: bool) -> None:
        """Without `wait` it only copies the tensors, or does nothing while the last checkpoint is being written."""
        run_on_rank0(lambda: self._save(progress, wait))

    def _save(self, progress: Progress, wait: bool) -> None:
        if self._writing is not None:
            if not (wait or self._writing.done()):
                return
            self._writing.result()  # raises if that write failed
        tensors = under("model", self._weights())
        tensors |= under("optimiser", self.step.optimiser.state())
        copies = {name: tensor.detach().to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}
        copied = torch.cuda.current_stream().record_event() if self.step.device.type == "cuda" else None
        self._writing = self.submit(self._write, copies, asdict(progress), copied)
        if wait:
            self._writing.result()

    def _write(self, tensors: dict[str, Tensor], notes: dict[str, Any], copied: torch.cuda.Event | None) -> None:
        if copied is not None:
            copied.synchronize()
        write_tensors(self.path, tensors, notes)
