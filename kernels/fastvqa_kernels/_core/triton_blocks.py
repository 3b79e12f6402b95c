"""What the Triton kernels that work on tiles share: the product and a check of indices."""

import torch
import triton
import triton.language as tl

from .triton_common import INTERPRETED, require

_WIDEN = tl.constexpr(INTERPRETED)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def dot_precision(dtype: torch.dtype) -> str:
    """`dot`'s precision, which for float32 follows torch's setting."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _WIDEN:  # the interpreter would multiply bfloat16's bits as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def require_in_range(
    index: tl.tensor, length: int, low: int, high: int, ALLOWED: tl.constexpr, MESSAGE: tl.constexpr
) -> None:
    """Asserts that each of these indices is in [low, high), or equals ALLOWED, which may be None."""
    for start in range(0, length, 1024):
        i = start + tl.arange(0, 1024)
        value = tl.load(index + i, i < length)
        valid = (i >= length) | ((value >= low) & (value < high))
        if ALLOWED is not None:
            valid |= value == ALLOWED
        require(valid, MESSAGE)
