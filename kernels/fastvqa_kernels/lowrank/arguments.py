"""What the kernels of the low-rank loss take, beside hidden [B, R] and v [R, C]."""

from typing import NamedTuple

from torch import Tensor

from ..cross_entropy.rows import LossArgs


class LowRankArgs(NamedTuple):
    """The fields of `LossArgs` that a low-rank loss can have."""

    target: Tensor  # [B, K]: each row's labels, with −100 for none
    score: Tensor | None  # [B, K]: what each label counts for; None means 1
    reduction: str
    backend: str
    bias: Tensor | None  # [C]
    smoothing: float

    def as_loss_args(self) -> LossArgs:
        """Return the same arguments as a linear head takes them."""
        return LossArgs(self.target, self.score, self.reduction, self.backend, bias=self.bias, smoothing=self.smoothing)
