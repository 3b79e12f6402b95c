"""What the Triton kernels that multiply tiles share: the matrix product, and a check of indices."""

import torch
import triton
import triton.language as tl

from .triton_common import INTERPRETED, require

_INTERPRETED = tl.constexpr(INTERPRETED)


def round_up(size: int, multiple: int) -> int:
    """Round `size` up to a multiple of `multiple`."""
    return (size + multiple - 1) // multiple * multiple


def dot_precision(dtype: torch.dtype) -> str:
    """Return `dot`'s PRECISION for this dtype. For float32 it follows torch's setting."""
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "ieee"


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return total + left @ right."""
    if _INTERPRETED:  # the interpreter would multiply bfloat16's bits as integers
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def require_in_range(
    index: tl.tensor, length: int, low: int, high: int, ALLOWED: tl.constexpr, MESSAGE: tl.constexpr
) -> None:
    """Assert that each of the `length` integers at `index` is in [low, high), or equals ALLOWED, which may be None."""
    for start in range(0, length, 1024):
        i = start + tl.arange(0, 1024)
        value = tl.load(index + i, i < length)
        valid = (i >= length) | ((value >= low) & (value < high))
        if ALLOWED is not None:
            valid |= value == ALLOWED
        require(valid, MESSAGE)
