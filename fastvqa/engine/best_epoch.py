"""`--keep best`: holds the weights of the last epoch whose val accuracy is within noise of the highest."""

import math
from pathlib import Path

from torch import Tensor, nn

from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.files import read_metadata, read_tensors, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors


class BestEpoch:
    """The weights of the best epoch so far.

    Args:
        model: The model that is being trained.
        path: The file that holds the weights, with the highest accuracy so far. A run that is stopped and resumed
            therefore chooses the same epoch. With None, they are held in memory.
        questions: The number of val questions behind each accuracy.
    """

    def __init__(self, model: nn.Module, path: Path | None, questions: int) -> None:
        self.model = model
        self.path = path
        self.questions = questions
        self.highest_accuracy = 0.0
        if path is not None and path.exists():
            self.highest_accuracy = read_metadata(path)["val_accuracy"]
        self._epoch_in_memory = 0
        self._weights_in_memory: dict[str, Tensor] = {}

    def offer(self, epoch: int, accuracy: float) -> None:
        """Keep the model's present weights, unless an earlier epoch was clearly more accurate."""
        # The highest of many noisy accuracies is mostly luck, and would often keep an epoch from before the learning
        # rate had fallen. So an earlier epoch must lead by more than the standard error of a difference.
        highest = self.highest_accuracy
        standard_error = math.sqrt(2 * highest * (1 - highest) / self.questions)
        if accuracy >= highest - standard_error:
            self.highest_accuracy = max(highest, accuracy)
            self._keep(epoch)

    def restore(self) -> int:
        """Put the kept weights into the model, and return their epoch."""
        weights = named_tensors(self.model, frozen=False)
        if self.path is None:
            for name, weight in weights.items():
                weight.detach().copy_(self._weights_in_memory[name])
            return self._epoch_in_memory
        saved, metadata = read_tensors(self.path)
        copy_into(weights, saved, self.path)
        return metadata["epoch"]

    def _keep(self, epoch: int) -> None:
        weights = named_tensors(self.model, frozen=False)
        path = self.path
        if path is None:
            self._epoch_in_memory = epoch
            self._weights_in_memory = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
        else:
            metadata = {"epoch": epoch, "val_accuracy": self.highest_accuracy}
            run_on_rank0(lambda: write_tensors(path, weights, metadata))
