"""What the Triton kernels share: autotuning, the running softmax, trigonometry and noise."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)


def config(warps: int, stages: int = 3, **blocks: int) -> Any:
    # Left to itself, ptxas spills a few registers to fit one more block on a multiprocessor.
    return triton.Config(blocks, num_warps=warps, num_stages=stages, maxnreg=min(255, 2048 // warps))


ROW_CONFIGS = [config(warps, BLOCK=128 * warps) for warps in (4, 8, 16)]


def autotune(configs: list[Any], key: Sequence[str], restore: Sequence[str] = ()) -> Callable[[Any], Any]:
    """`restore` names what a kernel overwrites, which each trial run must find as it was."""
    return triton.autotune(configs[:1] if INTERPRETED else configs, key=list(key), restore_value=list(restore))


@triton.jit
def accumulate_softmax(top: tl.tensor, total: tl.tensor, z: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Adds a tile of logits to a running maximum and sum of exponentials. Masked lanes hold −inf."""
    new_top = tl.maximum(top, tl.max(z, AXIS))
    origin = tl.where(new_top == -float("inf"), 0.0, new_top)
    shifted = z - origin if AXIS == 0 else z - origin[:, None]
    return new_top, total * tl.exp(top - origin) + tl.sum(tl.exp(shifted), AXIS)


@triton.jit
def sincos(x: tl.tensor) -> tuple:
    """Taylor series after reduction by π. tl.sin keeps a table in local memory for huge angles."""
    k = tl.floor(x * 0.318309886 + 0.5)
    r = x - k * 3.140625 - k * 9.67653590e-4
    q = r * r
    sine = ((((q * (-1 / 39916800) + 1 / 362880) * q - 1 / 5040) * q + 1 / 120) * q - 1 / 6) * q * r + r
    cosine = (((((q * (1 / 479001600) - 1 / 3628800) * q + 1 / 40320) * q - 1 / 720) * q + 1 / 24) * q - 0.5) * q + 1
    sign = 1 - 2 * (k - 2 * tl.floor(k * 0.5))
    return sign * sine, sign * cosine


@triton.jit
def _mix(h: tl.tensor) -> tl.tensor:
    h = (h ^ (h >> 16)) * 0x7FEB352D
    h = (h ^ (h >> 15)) * 0x846CA68B
    return h ^ (h >> 16)


@triton.jit
def normal(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """noise.normal, for some columns of one row."""
    first = _mix(_mix(seed.to(tl.uint32) + 0x9E3779B9) ^ row.to(tl.uint32))
    second = _mix(_mix((seed >> 32).to(tl.uint32) + 0x3C6EF372) + first)
    a = _mix((column.to(tl.uint32) ^ first) * 0x2C1B3C6D + second)
    b = _mix(a + first)
    _, cosine = sincos((b >> 8).to(tl.float32) * (3.14159265 / 16777216))
    return tl.sqrt(tl.maximum(-2 * tl.log(((a >> 8) + 1).to(tl.float32) * (1 / 16777216)), 0.0)) * cosine
