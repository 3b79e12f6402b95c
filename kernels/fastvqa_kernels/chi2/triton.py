"""The χ² solver in Triton, with the iteration of csrc/chi2_solver.h. A long row is shared among many programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_common import require
from .._core.triton_launch import kernel, warps

BLOCK = 1024
LONG_FROM = 32 * BLOCK  # entries; one program sweeps a shorter row sooner than several can agree on a cut
PROGRAMS = 256  # enough to fill a large GPU twice
MOST_PARTS = tl.constexpr(128)
# A long row's workspace, in float64: two counters, and three tables with a record of four numbers for each part.
TABLE = tl.constexpr(4 * MOST_PARTS.value)
WORKSPACE = tl.constexpr(16 + 3 * TABLE.value)


@triton.jit
def _entries(points: tl.tensor, mask: tl.tensor, i: tl.tensor, end: int) -> tuple:
    counts = i < end
    x = tl.load(points + i, counts, other=0.0).to(tl.float32)
    if mask is not None:
        counts &= tl.load(mask + i, counts, other=0) != 0
    return x, counts


@triton.jit
def _largest(points: tl.tensor, mask: tl.tensor, begin: int, end: int, BLOCK: tl.constexpr) -> tuple:
    """The largest entry, or +inf if any is not finite, and the number of entries."""
    tops, count = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(begin, end, BLOCK):
        x, counts = _entries(points, mask, start + tl.arange(0, BLOCK), end)
        tops = tl.where(counts, tl.maximum(tops, tl.where(tl.abs(x) < float("inf"), x, float("inf"))), tops)
        count += counts.to(tl.int32)
    return tl.max(tops, 0).to(tl.float64), tl.sum(count, 0).to(tl.float64)


@triton.jit
def _moments_above(
    points: tl.tensor, mask: tl.tensor, begin: int, end: int, top: tl.tensor, cut: tl.tensor, BLOCK: tl.constexpr
) -> tuple:
    """The count, sum, sum of squares and lowest of the entries above the cut, all measured from `top`."""
    count, total, squares = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    lows = tl.full([BLOCK], float("inf"), tl.float32)
    for start in range(begin, end, BLOCK):
        x, counts = _entries(points, mask, start + tl.arange(0, BLOCK), end)
        d = x.to(tl.float64) - top
        kept = counts & (d > cut)
        d, lows = tl.where(kept, d, 0.0), tl.where(kept, tl.minimum(lows, x), lows)
        count, total, squares = count + kept.to(tl.int32), total + d, squares + d * d
    return tl.sum(count, 0).to(tl.float64), tl.sum(total, 0), tl.sum(squares, 0), tl.min(lows, 0).to(tl.float64) - top


@triton.jit
def _solution(moments: tl.tuple, n: tl.tensor, radius: tl.tensor, PROJECT: tl.constexpr) -> tuple:
    """w = base + gain·(x − mean) on this support; the cut where w is 0; and whether that cut drops an entry."""
    k, total, squares, lowest = moments
    zero, base = tl.zeros([], tl.float64), 1 / tl.maximum(k, 1.0)
    mean = total / tl.maximum(k, 1.0)
    spread = squares - total * mean
    slack = tl.maximum((radius * k - (n - k)) / (n * k), zero)
    gain = tl.where(spread > 0, tl.sqrt(slack / spread), zero)
    if PROJECT:
        gain = tl.where((spread > 0) | (slack == 0), tl.minimum(gain, zero + 1), zero + 1)
    cut = mean - base / gain
    return (base, mean, gain, mean + gain * spread, lowest), cut, (spread > 0) & (gain > 0) & (lowest <= cut)


@triton.jit
def _write(
    points: tl.tensor, mask: tl.tensor, weights: tl.tensor, values: tl.tensor, gains: tl.tensor, begin: int, end: int,
    top: tl.tensor, solution: tl.tuple, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    base, mean, gain, value, lowest = solution
    broken = top == float("inf")
    for start in range(begin, end, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x, counts = _entries(points, mask, i, end)
        d = x.to(tl.float64) - top
        w = tl.where(d >= lowest, tl.maximum(base + gain * (d - mean), 0.0), 0.0).to(tl.float32)
        tl.store(weights + i, tl.where(counts, tl.where(broken, float("nan"), w), 0.0), i < end)
    value = tl.where(top == -float("inf"), 0.0, top + value)  # an empty row
    tl.store(values, tl.where(broken, float("nan"), value.to(tl.float32)), begin == 0)
    tl.store(gains, tl.where(broken, float("nan"), gain), begin == 0)


@triton.jit
def _radius(radii: tl.tensor, offset: tl.tensor, fixed_radius: float) -> tl.tensor:
    radius = tl.zeros([], tl.float64) + fixed_radius
    if radii is not None:
        radius = tl.load(radii + offset).to(tl.float64)
        require(radius >= 0, "radius must be at least 0")
    return radius


@kernel(unaligned=["points", "mask", "radii"], checked=True)
def chi2_kernel(
    points: tl.tensor, mask: tl.tensor, radii: tl.tensor, weights: tl.tensor, values: tl.tensor, gains: tl.tensor,
    size: int, mask_stride: tl.int64, radius_stride: tl.int64, fixed_radius: float, PROJECT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    points += row * size
    if mask is not None:
        mask += row * mask_stride
    radius = _radius(radii, row * radius_stride, fixed_radius)
    top, n = _largest(points, mask, 0, size, BLOCK)
    cut = tl.full([], -float("inf"), tl.float64)
    solution, cut, drops = _solution(_moments_above(points, mask, 0, size, top, cut, BLOCK), n, radius, PROJECT)
    while drops:
        solution, cut, drops = _solution(_moments_above(points, mask, 0, size, top, cut, BLOCK), n, radius, PROJECT)
    _write(points, mask, weights + row * size, values + row, gains + row, 0, size, top, solution, BLOCK)


@triton.jit
def _column(table: tl.tensor, field: tl.constexpr, live: tl.tensor, other: float) -> tl.tensor:
    """One field of every part's record. Volatile, as other programs wrote it."""
    return tl.load(table + field * MOST_PARTS + tl.arange(0, MOST_PARTS), live, other=other, volatile=True)


@kernel(aligned=["part_size"], checked=True)
def chi2_long_kernel(
    points: tl.tensor, mask: tl.tensor, radii: tl.tensor, weights: tl.tensor, values: tl.tensor, gains: tl.tensor,
    size: int, mask_stride: tl.int64, radius_stride: tl.int64, fixed_radius: float, workspace: tl.tensor,
    counters: tl.tensor, part_size: int, PROJECT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Solves a row in sweeps over its parts: the largest entry, moments until none is dropped, then the weights.

    A program draws a ticket that names a sweep and a part, and waits until the sweep before is done. It waits only
    for tickets that running programs hold, so nothing hangs if the programs do not all fit the GPU at once. The last
    sweep has one ticket for each program, which then ends. Records are joined in a fixed order, so results repeat.
    """
    row, parts = tl.program_id(1).to(tl.int64), tl.num_programs(0)
    points += row * size
    if mask is not None:
        mask += row * mask_stride
    radius, live = _radius(radii, row * radius_stride, fixed_radius), tl.arange(0, MOST_PARTS) < parts
    drawn, done = counters + 2 * row * WORKSPACE, counters + 2 * row * WORKSPACE + 1
    extremes = workspace + (row + 1) * WORKSPACE - 3 * TABLE
    going = parts > 0
    while going:
        ticket = tl.atomic_add(drawn, 1, sem="relaxed")
        sweep, part = ticket // parts, ticket % parts
        begin = part.to(tl.int64) * part_size
        end = tl.minimum(begin + part_size, size)
        while tl.atomic_add(done, 0, sem="acquire") < sweep * parts:
            pass
        if sweep == 0:
            part_top, part_count = _largest(points, mask, begin, end, BLOCK)
            tl.store(extremes + part, part_top)
            tl.store(extremes + MOST_PARTS + part, part_count)
        else:
            top, n = tl.max(_column(extremes, 0, live, -float("inf")), 0), tl.sum(_column(extremes, 1, live, 0.0), 0)
            before, now = extremes + (1 + sweep % 2) * TABLE, extremes + (2 - sweep % 2) * TABLE
            moments = (
                tl.sum(_column(before, 0, live, 0.0), 0),
                tl.sum(_column(before, 1, live, 0.0), 0),
                tl.sum(_column(before, 2, live, 0.0), 0),
                tl.min(_column(before, 3, live, float("inf")), 0),
            )
            solution, cut, drops = _solution(moments, n, radius, PROJECT)
            going = drops | (sweep == 1)
            if going:
                record = _moments_above(points, mask, begin, end, top, tl.where(sweep == 1, -float("inf"), cut), BLOCK)
                for field in tl.static_range(4):
                    tl.store(now + field * MOST_PARTS + part, record[field])
            else:
                _write(points, mask, weights + row * size, values + row, gains + row, begin, end, top, solution, BLOCK)
        tl.debug_barrier()  # every thread's reads and writes come before the release
        tl.atomic_add(done, 1, sem="release")


def solve(
    points: Tensor, mask: Tensor | None, radius: Tensor | None, fixed_radius: float, project: bool,
    weights: Tensor, value: Tensor, gain: Tensor,
) -> None:  # fmt: skip
    """One launch, and for long rows a second that clears the workspace."""
    rows, size = points.shape
    if rows == 0:
        return
    if mask is not None and mask.stride(1) != 1:
        mask = mask.contiguous()
    strides = 0 if mask is None else mask.stride(0), 0 if radius is None else radius.stride(0)
    inputs = points.contiguous(), mask, radius, weights, value, gain, size, *strides, fixed_radius
    options = {"PROJECT": project, "BLOCK": BLOCK, **warps(8)}
    if size < LONG_FROM or 2 * rows > PROGRAMS:
        chi2_kernel[(rows,)](*inputs, **options)
        return
    blocks = -(-size // BLOCK)
    part_size = BLOCK * -(-blocks // min(PROGRAMS // rows, MOST_PARTS.value))
    workspace = gain.new_zeros(rows, WORKSPACE.value)
    grid = -(-size // part_size), rows
    chi2_long_kernel[grid](*inputs, workspace, workspace.view(torch.int32), part_size, **options)
