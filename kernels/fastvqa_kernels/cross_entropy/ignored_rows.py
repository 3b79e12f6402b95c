"""Saves time by dropping a batch's unlabelled rows before a head's loss, for kernels that do not skip them."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.registration import is_traced
from .rows import LossArgs

# By back end, the fewest multiply-adds that a product must have for the labelled rows to be worth counting. On a GPU
# the host must wait for the count, which only a long product repays.
MIN_WORK = {"cpu": 1 << 21, "triton": 1 << 35}
MAX_LABELLED = 0.95  # as a fraction of the rows; fewer ignored rows do not repay the copy of x


def is_captured(x: Tensor) -> bool:
    """Return whether a CUDA graph is recording the work on x's device."""
    if not x.is_cuda:
        return False
    with torch.cuda.device(x.device):
        return torch.cuda.is_current_stream_capturing()


def _may_drop_rows(x: Tensor, weight_count: int, args: LossArgs) -> bool:
    """Return whether dropping the unlabelled rows leaves the loss as it is, and the host may look at the labels."""
    if args.kind == "binary":  # a row without labels has a loss too
        return False
    if args.seed is not None:  # a row's noise follows from its position
        return False
    if args.backend == "reference" or is_traced(x):
        return False
    return x.shape[0] * weight_count >= MIN_WORK[args.backend] and not is_captured(x)


def on_labelled_rows(
    loss: Callable[[Tensor, LossArgs], Tensor], x: Tensor, weight_count: int, args: LossArgs
) -> Tensor:
    """Return `loss(x, args)`, computed on the labelled rows alone where that saves time.

    Args:
        loss: A head's loss, as a function of its batch and its labels.
        x: The batch, [B, M].
        weight_count: The number of entries in the head's matrices, which is the multiply-adds of one row.
        args: The labels and the options.
    """
    if not _may_drop_rows(x, weight_count, args):
        return loss(x, args)
    labelled = (args.target != args.ignore_index).any(1).nonzero()[:, 0]
    if len(labelled) > MAX_LABELLED * len(x):
        return loss(x, args)

    def labelled_rows(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.index_select(0, labelled)

    labelled_args = args._replace(
        target=args.target.index_select(0, labelled),
        score=labelled_rows(args.score),
        group=labelled_rows(args.group),
        target_margin=labelled_rows(args.target_margin),
    )
    losses = loss(x.index_select(0, labelled), labelled_args)
    if args.reduction != "none":
        return losses
    return losses.new_zeros(len(x)).index_copy(0, labelled, losses)
