"""The head loss on the C++ row kernel."""

from torch import Tensor

from .._core.native import cpu
from .rows import LossArgs


def row_losses(product: Tensor, r: LossArgs, first_row: int, gradient: bool, nll: Tensor, d_margin: Tensor) -> None:
    blend, seed = 0.0 if r.blend is None else r.blend.item(), 0 if r.seed is None else r.seed.item()
    tensors = (product, r.target, r.score, r.table, r.group, r.target_margin, nll, d_margin)
    cpu.head_loss.default(*tensors, r.kind, r.scale, blend, r.noise_std, r.smoothing, seed, first_row, gradient)


def reduce(nll: Tensor, target: Tensor, score: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """The loss, and what each row's counts for in it."""
    rows = nll.shape[0]
    loss, share = nll.new_empty(rows if reduction == "none" else ()), nll.new_empty(rows)
    cpu.reduce_losses.default(nll, target, score, loss, share, reduction == "mean")
    return loss, share
