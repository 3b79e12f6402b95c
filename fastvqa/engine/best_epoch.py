"""`--keep best`: the weights of the last epoch that val cannot tell from its most accurate one."""

import math
from pathlib import Path

from torch import nn

from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.files import read_metadata, read_tensors, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors


class BestEpoch:
    """Keeps them in a file with the highest accuracy so far, so a run can stop at any moment and choose the same."""

    def __init__(self, model: nn.Module, path: Path, questions: int) -> None:
        self.model, self.path, self.questions = model, path, questions
        self.accuracy = read_metadata(path)["val_accuracy"] if path.exists() else 0.0

    def offer(self, epoch: int, accuracy: float) -> None:
        # The highest of many noisy accuracies is mostly luck, and would often keep an epoch from before the learning
        # rate had fallen. So an earlier epoch must lead by more than the standard error of a difference.
        if accuracy >= self.accuracy - math.sqrt(2 * self.accuracy * (1 - self.accuracy) / self.questions):
            self.accuracy = max(self.accuracy, accuracy)
            notes = {"epoch": epoch, "val_accuracy": self.accuracy}
            run_on_rank0(lambda: write_tensors(self.path, named_tensors(self.model, frozen=False), notes))

    def restore(self) -> int:
        """Puts the best weights into the model, and returns their epoch."""
        tensors, notes = read_tensors(self.path)
        copy_into(named_tensors(self.model, frozen=False), tensors, self.path)
        return notes["epoch"]
