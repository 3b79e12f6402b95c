"""What the Triton kernels that work on tiles share: the product, launch options and a check of indices."""

import torch
import triton
import triton.language as tl

from .triton_common import INTERPRETED, _mix, require

_WIDEN = tl.constexpr(INTERPRETED)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def warps(count: int) -> dict[str, int]:
    """Launch options. Left to itself, ptxas spills a few registers to fit one more block on a multiprocessor."""
    return {"num_warps": count, "maxnreg": min(255, 2048 // count)}


def precision(dtype: torch.dtype) -> str:
    """`dot`'s precision, which for float32 follows torch's setting."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _WIDEN:  # the interpreter would multiply bfloat16's bits as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def random_bits(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The first result of noise.random_bits."""
    first = _mix(_mix(seed.to(tl.uint32) + 0x9E3779B9) ^ row.to(tl.uint32))
    second = _mix(_mix((seed >> 32).to(tl.uint32) + 0x3C6EF372) + first)
    return _mix((column.to(tl.uint32) ^ first) * 0x2C1B3C6D + second)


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
