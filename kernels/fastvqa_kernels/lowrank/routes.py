"""Where the second product, hidden @ v, runs: inside a kernel, or in the library."""

import torch
from torch import Tensor

from .._core.arguments import holds
from .._core.backends import triton_multiplies
from ..cross_entropy.cpu_unlabelled import tiles_win

# On a CPU
MOST_CLASSES = 16384  # the kernels want a block of logits in the cache
MOST_KEPT_ROWS = 96  # up to here the loss keeps its logits
FEWEST_RECOMPUTED_ROWS = 1024  # from here it makes them again; in between the library is as fast
FEWEST_TILED_ROWS = 32  # fewer do not repay packing v

# On a GPU
MOST_LABELS = 16  # of a row; the backward pass compares each with every class
RANK_MULTIPLE = 8  # 16 bytes of half precision


def softmax_inside(backend: str, hidden: Tensor, classes: int) -> bool:
    rank, dtype = hidden.shape[-1], hidden.dtype
    if backend == "triton":  # past these ranks, a tile's operands outgrow the registers
        return rank <= (16 if dtype == torch.float32 else 128) and triton_multiplies(hidden.device)
    # The C++ multiplies in float32, so a processor's bfloat16 instructions win at a lower rank.
    return rank <= (128 if dtype == torch.float32 else 32) and classes <= MOST_CLASSES


def softmax_in_tiles(backend: str, hidden: Tensor, classes: int) -> bool:
    rows, rank = hidden.shape[1:]
    return backend == "cpu" and rows >= FEWEST_TILED_ROWS and tiles_win(rows, rank, classes, hidden.dtype)


def loss_inside(backend: str, hidden: Tensor, classes: int, labels: int) -> bool:
    rows, rank = hidden.shape
    if backend == "triton":
        # The backward pass has one program for each tile of classes, so many rows of few classes suit the library.
        suits = 0 < labels <= MOST_LABELS and holds(rows > 0) and holds(rows <= max(classes, 1024))
        return suits and softmax_inside(backend, hidden, classes)
    if holds(rows <= MOST_KEPT_ROWS):
        return holds(rows > 0) and softmax_inside(backend, hidden, classes)
    # Making the logits again is a fourth product, which pays only at low rank.
    return holds(rows >= FEWEST_RECOMPUTED_ROWS) and rank <= 64 and classes <= MOST_CLASSES
