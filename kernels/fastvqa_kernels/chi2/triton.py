"""The χ² solver in Triton: one program per row, with the iteration of csrc/chi2_solver.h."""

import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_common import ROW_CONFIGS, autotune
from .radius import radius_on_device


@triton.jit
def _entries(points: tl.tensor, mask: tl.tensor, i: tl.tensor, size: int) -> tuple:
    counts = i < size
    if mask is not None:
        counts &= tl.load(mask + i, counts, other=0) != 0
    return tl.load(points + i, counts, other=0.0), counts


@triton.jit
def _moments_above(
    points: tl.tensor, mask: tl.tensor, size: int, top: tl.tensor, cut: tl.tensor, BLOCK: tl.constexpr
) -> tuple:
    count, total, squares = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    for start in range(0, size, BLOCK):
        x, counts = _entries(points, mask, start + tl.arange(0, BLOCK), size)
        d = x.to(tl.float64) - top
        kept = counts & (d > cut)
        d = tl.where(kept, d, 0.0)
        count, total, squares = count + kept.to(tl.int32), total + d, squares + d * d
    return tl.sum(count, 0).to(tl.float64), tl.sum(total, 0), tl.sum(squares, 0)


@autotune(ROW_CONFIGS, key=["bucket"])
@triton.jit
def chi2_kernel(
    points: tl.tensor, mask: tl.tensor, radii: tl.tensor, weights: tl.tensor, values: tl.tensor, gains: tl.tensor,
    size: int, bucket: int, PROJECT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    points += row * size
    if mask is not None:
        mask += row * size
    tops = tl.full([BLOCK], -float("inf"), tl.float32)  # any entry that is not finite makes this +inf
    for start in range(0, size, BLOCK):
        x, counts = _entries(points, mask, start + tl.arange(0, BLOCK), size)
        tops = tl.where(counts, tl.maximum(tops, tl.where(tl.abs(x) < float("inf"), x, float("inf"))), tops)
    largest = tl.max(tops, 0)
    broken = largest == float("inf")
    top = tl.where(tl.abs(largest) == float("inf"), 0.0, largest).to(tl.float64)

    zero, radius = tl.zeros([], tl.float64), tl.load(radii + row)
    cut, base, mean, gain, value = zero - float("inf"), zero, zero, zero, zero
    k, total, squares = _moments_above(points, mask, size, top, cut, BLOCK)
    n = k
    going = (k > 0) & (largest < float("inf"))
    while going:
        base, mean = 1 / k, total / k
        spread = squares - total * mean
        slack = tl.maximum((radius * k - (n - k)) / (n * k), zero)
        gain = tl.where(spread > 0, tl.sqrt(slack / spread), zero)
        if PROJECT:
            gain = tl.where((spread > 0) | (slack == 0), tl.minimum(gain, zero + 1), zero + 1)
        value = mean + gain * spread
        higher = tl.where((spread > 0) & (gain > 0), tl.maximum(mean - base / gain, cut), cut)
        fewer, total, squares = _moments_above(points, mask, size, top, higher, BLOCK)
        going = (fewer < k) & (fewer > 0)
        cut, k = tl.where(going, higher, cut), fewer

    for start in range(0, size, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x, counts = _entries(points, mask, i, size)
        d = x.to(tl.float64) - top
        w = tl.where(d > cut, tl.maximum(base + gain * (d - mean), zero), zero).to(tl.float32)
        tl.store(weights + row * size + i, tl.where(counts, tl.where(broken, float("nan"), w), 0.0), i < size)
    tl.store(values + row, tl.where(broken, float("nan"), (top + value).to(tl.float32)))
    tl.store(gains + row, tl.where(broken, zero + float("nan"), gain))


def solve(
    points: Tensor, mask: Tensor | None, radius: Tensor | None, fixed_radius: float, project: bool,
    weights: Tensor, value: Tensor, gain: Tensor,
) -> None:  # fmt: skip
    rows, size = points.shape
    radius = radius_on_device(points, radius, fixed_radius)
    if rows:
        chi2_kernel[(rows,)](points, mask, radius, weights, value, gain, size, size.bit_length(), PROJECT=project)
