"""Leaves the rows without a label out of a loss's products, on the routes whose kernels would multiply them."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.registration import is_traced
from .rows import LossArgs

# Multiply-adds of a product. A GPU's host must wait for the count, which only a long product repays.
MIN_WORK = {"cpu": 1 << 21, "triton": 1 << 35}
MAX_LABELLED = 0.95  # of the rows; fewer ignored ones do not repay the copy of x


def is_captured(x: Tensor) -> bool:
    """Whether a CUDA graph records the work on x's device."""
    if not x.is_cuda:
        return False
    with torch.cuda.device(x.device):
        return torch.cuda.is_current_stream_capturing()


def _may_count(x: Tensor, weights: int, args: LossArgs) -> bool:
    """Whether dropping rows leaves the loss as it is, and the host may look at the labels."""
    if args.kind == "binary" or args.seed is not None:  # every row has a loss, or noise that follows from its place
        return False
    if args.backend == "reference" or is_traced(x) or x.shape[0] * weights < MIN_WORK[args.backend]:
        return False
    return not is_captured(x)


def on_labelled_rows(loss: Callable[[Tensor, LossArgs], Tensor], x: Tensor, weights: int, args: LossArgs) -> Tensor:
    """Return loss(x, args) for a head of so many weights. Where that saves time, it gets only the labelled rows."""
    if not _may_count(x, weights, args):
        return loss(x, args)
    labelled = (args.target != args.ignore_index).any(1).nonzero()[:, 0]
    if len(labelled) > MAX_LABELLED * len(x):
        return loss(x, args)

    def picked(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.index_select(0, labelled)

    of_labelled = args._replace(
        target=args.target.index_select(0, labelled),
        score=picked(args.score),
        group=picked(args.group),
        target_margin=picked(args.target_margin),
    )
    losses = loss(x.index_select(0, labelled), of_labelled)
    if args.reduction != "none":
        return losses
    return losses.new_zeros(len(x)).index_copy(0, labelled, losses)
