"""Decides where a low-rank head's second product, hidden @ v, runs: fused into a Triton kernel, or in the library."""

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy
from .._core.backends import triton_uses_tensor_cores

MAX_LABELS = 16  # of a row; the fused backward pass compares each with every class
RANK_MULTIPLE = 8  # 16 bytes of half precision


def softmax_fuses_product(backend: str, hidden: Tensor) -> bool:
    """Return whether the softmax's kernel multiplies hidden [..., R] itself."""
    max_rank = 16 if hidden.dtype == torch.float32 else 128  # past these, a tile's operands outgrow the registers
    return backend == "triton" and hidden.shape[-1] <= max_rank and triton_uses_tensor_cores(hidden.device)


def loss_fuses_product(backend: str, hidden: Tensor, classes: int, labels: int) -> bool:
    """Return whether the loss's kernels multiply hidden [B, R] themselves, for so many labels in each row.

    The backward pass has one program for each tile of classes, so a large batch needs enough classes.
    """
    if not softmax_fuses_product(backend, hidden) or not 0 < labels <= MAX_LABELS:
        return False
    rows = hidden.shape[0]
    return sizes_satisfy(rows > 0) and sizes_satisfy(rows <= max(classes, 1024))
