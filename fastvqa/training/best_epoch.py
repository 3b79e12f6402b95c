"""`--keep best`: the weights of the epoch that was most accurate on val."""

from pathlib import Path

from torch import nn

from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.files import read_tensors, reading, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors


class BestEpoch:
    """Keeps them in a file that also holds their accuracy, so a run can stop at any moment and choose the same."""

    def __init__(self, model: nn.Module, path: Path) -> None:
        self.model, self.path = model, path
        self.accuracy = run_on_rank0(self._stored_accuracy)

    def _stored_accuracy(self) -> float:
        if not self.path.exists():
            return 0.0
        with reading(self.path):
            return read_tensors(self.path)[1]["val_accuracy"]

    def offer(self, epoch: int, accuracy: float) -> None:
        if accuracy >= self.accuracy:  # of equals the later one wins, since a small val ties often
            self.accuracy, notes = accuracy, {"epoch": epoch, "val_accuracy": accuracy}
            run_on_rank0(lambda: write_tensors(self.path, named_tensors(self.model, frozen=False), notes))

    def restore(self) -> int:
        """Puts the best weights into the model, and returns their epoch."""
        tensors, notes = read_tensors(self.path)
        copy_into(named_tensors(self.model, frozen=False), tensors, self.path)
        return notes["epoch"]
