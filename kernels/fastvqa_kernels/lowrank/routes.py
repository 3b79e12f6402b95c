"""Where a GPU runs the second product, hidden @ v: inside a Triton kernel, or in the library."""

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy
from .._core.backends import triton_uses_tensor_cores

MOST_LABELS = 16  # of a row; the backward pass compares each with every class
RANK_MULTIPLE = 8  # 16 bytes of half precision


def softmax_inside(backend: str, hidden: Tensor) -> bool:
    """Whether the product runs inside the kernel. Past these ranks, a tile's operands outgrow the registers."""
    max_rank = 16 if hidden.dtype == torch.float32 else 128
    return backend == "triton" and hidden.shape[-1] <= max_rank and triton_uses_tensor_cores(hidden.device)


def loss_inside(backend: str, hidden: Tensor, classes: int, labels: int) -> bool:
    """The same for the loss. Its backward pass has one program for each tile of classes, so needs enough of those."""
    if not (softmax_inside(backend, hidden) and 0 < labels <= MOST_LABELS):
        return False
    rows = hidden.shape[0]
    return sizes_satisfy(rows > 0) and sizes_satisfy(rows <= max(classes, 1024))
