"""The χ² solver in Triton, with the iteration of csrc/chi2_solver.h. op.py describes its arguments and results.

On a "support" of k entries the weights are w = 1/k + gain·(x − mean), which is positive above the "cutoff"
mean − 1/(k·gain). The solver starts with all entries, drops those under the cutoff, and solves again until none is
dropped. That ends at the exact answer, with no sort. Entries are measured from their row's largest, in float64.

One program solves a short row. A long row is split into parts, which many programs share.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_common import require
from .._core.triton_launch import kernel, warps

BLOCK = 1024
LONG_FROM = 32 * BLOCK  # entries; one program sweeps a shorter row sooner than several can agree on a cutoff
PROGRAMS = 256  # enough to fill a large GPU twice
MAX_PARTS = tl.constexpr(128)
# A long row's workspace, in float64: room for two counters, and then three tables [4, MAX_PARTS]. The first table has
# each part's largest entry and count. The sweeps take turns to write their parts' moments to the other two.
TABLE = tl.constexpr(4 * MAX_PARTS.value)
WORKSPACE = tl.constexpr(16 + 3 * TABLE.value)


@triton.jit
def _load_entries(points: tl.tensor, mask: tl.tensor, index: tl.tensor, end: int) -> tuple:
    """Return these entries of a row in float32, and which of them are before `end` and within the mask."""
    is_valid = index < end
    x = tl.load(points + index, is_valid, other=0.0).to(tl.float32)
    if mask is not None:
        is_valid &= tl.load(mask + index, is_valid, other=0) != 0
    return x, is_valid


@triton.jit
def _largest_and_count(points: tl.tensor, mask: tl.tensor, begin: int, end: int, BLOCK: tl.constexpr) -> tuple:
    """Return the largest valid entry from `begin` to `end`, or +inf if any is not finite, and their number."""
    largest = tl.full([BLOCK], -float("inf"), tl.float32)
    count = tl.zeros([BLOCK], tl.int32)
    for start in range(begin, end, BLOCK):
        x, is_valid = _load_entries(points, mask, start + tl.arange(0, BLOCK), end)
        x = tl.where(tl.abs(x) < float("inf"), x, float("inf"))
        largest = tl.where(is_valid, tl.maximum(largest, x), largest)
        count += is_valid.to(tl.int32)
    return tl.max(largest, 0).to(tl.float64), tl.sum(count, 0).to(tl.float64)


@triton.jit
def _moments_above(
    points: tl.tensor, mask: tl.tensor, begin: int, end: int, largest: tl.tensor, cutoff: tl.tensor, BLOCK: tl.constexpr
) -> tuple:
    """Return the count, sum, sum of squares and lowest of the entries above the cutoff, measured from `largest`."""
    count = tl.zeros([BLOCK], tl.int32)
    total = tl.zeros([BLOCK], tl.float64)
    squares = tl.zeros([BLOCK], tl.float64)
    lowest = tl.full([BLOCK], float("inf"), tl.float32)
    for start in range(begin, end, BLOCK):
        x, is_valid = _load_entries(points, mask, start + tl.arange(0, BLOCK), end)
        shifted = x.to(tl.float64) - largest
        in_support = is_valid & (shifted > cutoff)
        shifted = tl.where(in_support, shifted, 0.0)
        lowest = tl.where(in_support, tl.minimum(lowest, x), lowest)
        count += in_support.to(tl.int32)
        total += shifted
        squares += shifted * shifted
    return (
        tl.sum(count, 0).to(tl.float64),
        tl.sum(total, 0),
        tl.sum(squares, 0),
        tl.min(lowest, 0).to(tl.float64) - largest,
    )


@triton.jit
def _solve_on_support(moments: tl.tuple, n: tl.tensor, radius: tl.tensor, PROJECT: tl.constexpr) -> tuple:
    """Return the solution on the support with these moments, its cutoff, and whether that cutoff drops an entry.

    The row has n entries in all. The solution is for `_store_solution`.
    """
    k, total, squares, lowest = moments
    zero = tl.zeros([], tl.float64)
    uniform_weight = 1 / tl.maximum(k, 1.0)
    mean = total / tl.maximum(k, 1.0)
    spread = squares - total * mean  # Σ(x − mean)²
    slack = tl.maximum((radius * k - (n - k)) / (n * k), zero)  # the largest Σw² − 1/k that the ball allows
    gain = tl.where(spread > 0, tl.sqrt(slack / spread), zero)
    if PROJECT:  # a projection moves no further than x itself
        gain = tl.where((spread > 0) | (slack == 0), tl.minimum(gain, zero + 1), zero + 1)
    cutoff = mean - uniform_weight / gain
    value = mean + gain * spread  # w·x
    drops_entry = (spread > 0) & (gain > 0) & (lowest <= cutoff)
    solution = uniform_weight, mean, gain, value, lowest
    return solution, cutoff, drops_entry


@triton.jit
def _store_solution(
    points: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    gains: tl.tensor,
    begin: int,
    end: int,
    largest: tl.tensor,
    solution: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """Write a row's weights from `begin` to `end`. The part that begins at 0 also writes the row's value and gain."""
    uniform_weight, mean, gain, value, lowest = solution
    is_broken = largest == float("inf")  # an entry is not finite, which makes the whole row NaN
    for start in range(begin, end, BLOCK):
        index = start + tl.arange(0, BLOCK)
        x, is_valid = _load_entries(points, mask, index, end)
        shifted = x.to(tl.float64) - largest
        weight = tl.maximum(uniform_weight + gain * (shifted - mean), 0.0)
        weight = tl.where(shifted >= lowest, weight, 0.0).to(tl.float32)
        weight = tl.where(is_broken, float("nan"), weight)
        tl.store(weights + index, tl.where(is_valid, weight, 0.0), index < end)
    value = tl.where(largest == -float("inf"), 0.0, largest + value)  # an empty row has the value 0
    tl.store(values, tl.where(is_broken, float("nan"), value.to(tl.float32)), begin == 0)
    tl.store(gains, tl.where(is_broken, float("nan"), gain), begin == 0)


@triton.jit
def _load_radius(radii: tl.tensor, offset: tl.tensor, fixed_radius: float) -> tl.tensor:
    """Return a row's radius in float64: its own if there are `radii`, and otherwise the fixed one."""
    radius = tl.zeros([], tl.float64) + fixed_radius
    if radii is not None:
        radius = tl.load(radii + offset).to(tl.float64)
        require(radius >= 0, "radius must be at least 0")
    return radius


@kernel(unaligned=["points", "mask", "radii"], checked=True)
def chi2_kernel(
    points: tl.tensor,  # [rows, size]
    mask: tl.tensor,  # [rows, size], or None
    radii: tl.tensor,  # [rows], or None for `fixed_radius`
    weights: tl.tensor,  # written: [rows, size]
    values: tl.tensor,  # written: [rows]
    gains: tl.tensor,  # written: [rows]
    size: int,
    mask_stride: tl.int64,
    radius_stride: tl.int64,
    fixed_radius: float,
    PROJECT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Solve one row."""
    row = tl.program_id(0).to(tl.int64)
    points += row * size
    if mask is not None:
        mask += row * mask_stride
    radius = _load_radius(radii, row * radius_stride, fixed_radius)
    largest, n = _largest_and_count(points, mask, 0, size, BLOCK)

    cutoff = tl.full([], -float("inf"), tl.float64)
    solution, cutoff, drops_entry = _solve_on_support(
        _moments_above(points, mask, 0, size, largest, cutoff, BLOCK), n, radius, PROJECT
    )
    while drops_entry:
        moments = _moments_above(points, mask, 0, size, largest, cutoff, BLOCK)
        solution, cutoff, drops_entry = _solve_on_support(moments, n, radius, PROJECT)
    _store_solution(points, mask, weights + row * size, values + row, gains + row, 0, size, largest, solution, BLOCK)


@triton.jit
def _load_field(table: tl.tensor, field: tl.constexpr, is_part: tl.tensor, other: float) -> tl.tensor:
    """Load one field of a table for every part. The load is volatile, since other programs wrote the table."""
    return tl.load(table + field * MAX_PARTS + tl.arange(0, MAX_PARTS), is_part, other=other, volatile=True)


@triton.jit
def _join_moments(table: tl.tensor, is_part: tl.tensor) -> tuple:
    """Return a row's moments, as `_moments_above` gives them, from those of its parts."""
    count = tl.sum(_load_field(table, 0, is_part, 0.0), 0)
    total = tl.sum(_load_field(table, 1, is_part, 0.0), 0)
    squares = tl.sum(_load_field(table, 2, is_part, 0.0), 0)
    lowest = tl.min(_load_field(table, 3, is_part, float("inf")), 0)
    return count, total, squares, lowest


@kernel(aligned=["part_size"], checked=True)
def chi2_long_kernel(
    points: tl.tensor,  # this and the next nine are as for `chi2_kernel`
    mask: tl.tensor,
    radii: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    gains: tl.tensor,
    size: int,
    mask_stride: tl.int64,
    radius_stride: tl.int64,
    fixed_radius: float,
    workspace: tl.tensor,  # [rows, WORKSPACE] float64, zeroed
    counters: tl.tensor,  # the same memory as int32
    part_size: int,
    PROJECT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Solve a long row together with other programs, in sweeps over its parts.

    Sweep 0 finds the largest entry. The next sweeps take moments until no entry is dropped, and the last writes the
    weights. A program draws a ticket that names a sweep and a part, and waits until the sweep before is done. It waits
    only for tickets that running programs hold, so nothing hangs if the programs do not all fit the GPU at once. The
    last sweep has one ticket for each program, which then ends. Parts are joined in a fixed order, so results repeat.
    """
    row = tl.program_id(1).to(tl.int64)
    parts = tl.num_programs(0)
    points += row * size
    if mask is not None:
        mask += row * mask_stride
    radius = _load_radius(radii, row * radius_stride, fixed_radius)
    is_part = tl.arange(0, MAX_PARTS) < parts
    tickets_drawn = counters + 2 * row * WORKSPACE
    tickets_done = tickets_drawn + 1
    tables = workspace + (row + 1) * WORKSPACE - 3 * TABLE

    is_running = parts > 0  # true, as a value of the kernel and not a constant
    while is_running:
        ticket = tl.atomic_add(tickets_drawn, 1, sem="relaxed")
        sweep = ticket // parts
        part = ticket % parts
        begin = part.to(tl.int64) * part_size
        end = tl.minimum(begin + part_size, size)
        while tl.atomic_add(tickets_done, 0, sem="acquire") < sweep * parts:
            pass

        if sweep == 0:
            part_largest, part_count = _largest_and_count(points, mask, begin, end, BLOCK)
            tl.store(tables + part, part_largest)
            tl.store(tables + MAX_PARTS + part, part_count)
        else:
            largest = tl.max(_load_field(tables, 0, is_part, -float("inf")), 0)
            n = tl.sum(_load_field(tables, 1, is_part, 0.0), 0)
            previous_table = tables + (1 + sweep % 2) * TABLE
            current_table = tables + (2 - sweep % 2) * TABLE
            moments = _join_moments(previous_table, is_part)
            solution, cutoff, drops_entry = _solve_on_support(moments, n, radius, PROJECT)
            # Sweep 1 has no moments before it, so it ignores that solution and takes every entry.
            is_running = drops_entry | (sweep == 1)
            if is_running:
                part_cutoff = tl.where(sweep == 1, -float("inf"), cutoff)
                part_moments = _moments_above(points, mask, begin, end, largest, part_cutoff, BLOCK)
                for field in tl.static_range(4):
                    tl.store(current_table + field * MAX_PARTS + part, part_moments[field])
            else:
                row_weights = weights + row * size
                _store_solution(
                    points, mask, row_weights, values + row, gains + row, begin, end, largest, solution, BLOCK
                )
        tl.debug_barrier()  # every thread's reads and writes come before the release
        tl.atomic_add(tickets_done, 1, sem="release")


def solve(
    points: Tensor,
    mask: Tensor | None,
    radius: Tensor | None,
    fixed_radius: float,
    project: bool,
    weights: Tensor,
    value: Tensor,
    gain: Tensor,
) -> None:
    """Solve each row of `points` [rows, N], and fill `weights` [rows, N], `value` [rows] and `gain` [rows].

    It takes one launch, and for long rows a second that zeroes the workspace.
    """
    rows, size = points.shape
    if rows == 0:
        return
    if mask is not None and mask.stride(1) != 1:
        mask = mask.contiguous()
    arguments = {
        "points": points.contiguous(),
        "mask": mask,
        "radii": radius,
        "weights": weights,
        "values": value,
        "gains": gain,
        "size": size,
        "mask_stride": 0 if mask is None else mask.stride(0),
        "radius_stride": 0 if radius is None else radius.stride(0),
        "fixed_radius": fixed_radius,
        "PROJECT": project,
        "BLOCK": BLOCK,
        **warps(8),
    }
    rows_fill_the_gpu = 2 * rows > PROGRAMS
    if size < LONG_FROM or rows_fill_the_gpu:
        chi2_kernel[(rows,)](**arguments)
        return

    max_parts = min(PROGRAMS // rows, MAX_PARTS.value)
    part_size = BLOCK * triton.cdiv(triton.cdiv(size, BLOCK), max_parts)
    workspace = gain.new_zeros(rows, WORKSPACE.value)
    chi2_long_kernel[triton.cdiv(size, part_size), rows](
        workspace=workspace, counters=workspace.view(torch.int32), part_size=part_size, **arguments
    )
