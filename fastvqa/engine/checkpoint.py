"""Saves and loads checkpoints. A thread writes them while training goes on.

A checkpoint is one safetensors file, with the model's weights, the optimiser's state and, as metadata, the `Progress`.
"""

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
    """How far training has come. Its fields are keys of a checkpoint.

    With the weights and the optimiser's state it is all that a run needs to resume, since the order of the questions
    and the noise follow from `step`.
    """

    step: int = 0  # the number of steps done
    seconds: float = 0.0  # spent on loading batches and stepping
    updates: int = 0  # the steps whose update the optimiser applied and did not skip, up to the last whole epoch
    history: list[dict[str, Any]] = field(default_factory=list)  # each epoch's `epoch`, `loss` and `val_accuracy`


class Checkpointer(ThreadPoolExecutor):
    """Keeps the checkpoint of a step's model and optimiser in `path`. Leaving its `with` block waits for any write."""

    def __init__(self, path: Path, step: Step) -> None:
        super().__init__(max_workers=1)
        self.path = path
        self.step = step
        self._last_write: Future[None] | None = None

    def load(self, upgrade: StateUpgrade | None = None) -> Progress:
        """Restore the weights and the optimiser, and return how far training had come.

        `upgrade` adapts the optimiser's state, for a checkpoint that an earlier release may have written.
        """
        tensors, metadata = read_tensors(self.path)
        copy_into(self._weights(), within("model", tensors), self.path)
        with reading(self.path):
            optimiser = self.step.optimiser
            state = within("optimiser", tensors)
            if upgrade is not None:
                state = upgrade(state, optimiser.state())
            optimiser.restore(state)
            return Progress(**metadata)

    def save(self, progress: Progress, wait: bool) -> None:
        """Save a checkpoint from the first process. Every process must call it.

        Args:
            progress: How far training has come.
            wait: If set, return only when the file is written. Otherwise return once the tensors are copied, and
                save nothing if the last checkpoint is still being written.
        """
        run_on_rank0(lambda: self._save(progress, wait))

    def _weights(self) -> dict[str, Tensor]:
        """Return the model's tensors that a checkpoint holds.

        Frozen weights are left out, since a pretrained backbone loads them again when it is built. They are kept in a
        run with --init-from, where they came from another run and may differ from the pretrained ones.
        """
        model = self.step.model
        includes_frozen = bool(model.settings.init_from)
        return named_tensors(model, frozen=includes_frozen)

    def _save(self, progress: Progress, wait: bool) -> None:
        if self._last_write is not None:
            if not wait and not self._last_write.done():
                return
            self._last_write.result()  # raises if that write failed
        tensors = under("model", self._weights()) | under("optimiser", self.step.optimiser.state())
        copies = {name: tensor.detach().to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}
        copied = None
        if self.step.device.type == "cuda":  # the copies are still under way, and the writing thread waits for them
            copied = torch.cuda.current_stream().record_event()
        self._last_write = self.submit(self._write, copies, asdict(progress), copied)
        if wait:
            self._last_write.result()

    def _write(self, tensors: dict[str, Tensor], metadata: dict[str, Any], copied: torch.cuda.Event | None) -> None:
        if copied is not None:
            copied.synchronize()
        write_tensors(self.path, tensors, metadata)
