"""Joins the parts of the engine: from a model and its training questions to a trained model.

Both the `train` command and `fastvqa.engine.fit` train through `Trainer`.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

import fastvqa_kernels as fk
from fastvqa.data.collator import Collator
from fastvqa.engine import loop
from fastvqa.engine.batches import input_dtype
from fastvqa.engine.best_epoch import BestEpoch
from fastvqa.engine.checkpoint import Checkpointer, Progress
from fastvqa.engine.device import DTYPES, choose_precision, plain_pytorch
from fastvqa.engine.sampler import BatchSampler
from fastvqa.engine.step_choice import STEP_NAMES, choose_step, step_kind
from fastvqa.methods.model import VQAModel
from fastvqa.utils.console import log
from fastvqa.utils.distributed import world_size


class Trainer:
    """Trains one model, on the fastest step that agrees with plain PyTorch on the first batch.

    The constructor builds and checks that step. Call `run` within `backend_context`, and `close` afterwards.

    Args:
        model: The model, already on its device. Its `settings` say how it is trained.
        make_collator: Returns the collator of the training questions, given the dtype in which the step will ask for
            their image features.
        compiled: True adds torch.compile, and False turns the CUDA graph off.

    Attributes:
        step: What computes a batch's gradient and updates the weights.
        backend: The name of the operators' back end that training uses.
        progress: How far training has come. To resume, replace it by a checkpoint's before calling `run`.
    """

    def __init__(
        self, model: VQAModel, make_collator: Callable[[torch.dtype], Collator], compiled: bool | None = None
    ) -> None:
        self.model = model
        self.precision = choose_precision(model.settings.precision, model.device)
        dtype = DTYPES[self.precision]
        collator = make_collator(input_dtype(model, dtype))
        sampler = BatchSampler(collator, model.settings)

        # Weights that come from another run must keep the input statistics that they were trained with.
        if not model.settings.init_from:
            for member in model.members:
                member.backbone.fit_inputs(collator)

        self.step, self.backend = choose_step(model, sampler, dtype, compiled)
        self.progress = Progress()
        log(self._description())

    def backend_context(self) -> AbstractContextManager[None]:
        """Return the context in which to train and evaluate. It turns off kernels that failed the first-batch check."""
        if self.backend == fk.backend_for(self.model.counts):
            return nullcontext()
        return plain_pytorch()

    def run(
        self,
        val_accuracy: Callable[[], float],
        best_epoch: BestEpoch,
        checkpointer: Checkpointer | None = None,
        save_every: float = math.inf,
        log_epoch: Callable[[dict[str, Any]], None] = lambda epoch: None,
    ) -> dict[str, Any]:
        """Train to the last step, and leave the model with the weights of the epoch that its `keep` setting asks for.

        Args:
            val_accuracy: Measures the model's accuracy on val. It is called after each epoch.
            best_epoch: Where the best epoch's weights are held, if `keep` is "best".
            checkpointer: Saves a checkpoint after each epoch, and when the process is told to stop.
            save_every: The seconds between checkpoints within an epoch.
            log_epoch: Is given each new entry of `progress.history`.

        Returns:
            A summary of the training, under its keys in metrics.json.
        """
        progress = self.progress
        keeps_best = self.model.settings.keep == "best"

        def validate() -> float:
            accuracy = val_accuracy()
            if keeps_best:
                best_epoch.offer(len(progress.history) + 1, accuracy)
            return accuracy

        loop.train(self.step, progress, checkpointer, save_every, validate, log_epoch)
        kept_epoch = best_epoch.restore() if keeps_best else self.model.settings.epochs
        self.model.zero_grad()
        return {
            "backend": self.backend,
            "precision": self.precision,
            "step": step_kind(self.step),
            "kept_epoch": kept_epoch,
            "steps": progress.step,
            "skipped_steps": progress.step - progress.updates,
            "train_seconds": progress.seconds,
        }

    def close(self) -> None:
        """Free the step's CUDA graphs."""
        self.step.close()

    def _description(self) -> str:
        """Return the log line that says what is trained, and how."""
        settings = self.model.settings
        how = [f"back end {self.backend}", self.precision, f"{STEP_NAMES[step_kind(self.step)]} step"]
        if self.step.compiled:
            how.append("compiled")
        if world_size() > 1:
            how.append(f"{world_size()} processes")
        return f"training {settings.method} on {settings.backbone} (preset {settings.preset}; {', '.join(how)})"
