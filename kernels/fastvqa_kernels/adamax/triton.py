"""The updates in Triton. A fused step is five launches, and no sum depends on the order of atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_launch import kernel
from . import state as constants
from .state import State

BLOCK = tl.constexpr(constants.BLOCK)
EPSILON = tl.constexpr(constants.EPSILON)
LOWEST_SCALE, HIGHEST_SCALE = tl.constexpr(constants.LOWEST_SCALE), tl.constexpr(constants.HIGHEST_SCALE)
GROW_AFTER = tl.constexpr(constants.GROW_AFTER)
INFINITY = tl.constexpr(float("inf"))


@kernel(aligned=["size"])
def adamax_kernel(
    parameter: tl.tensor, gradient: tl.tensor, average: tl.tensor, peak: tl.tensor, factor: tl.tensor,
    step_size: tl.tensor, size: tl.int64, beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    grad_scale = tl.load(factor).to(tl.float32)
    if tl.abs(grad_scale) < INFINITY:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        live = at < size
        g = tl.load(gradient + at, live) * grad_scale
        mean = beta1 * tl.load(average + at, live) + (1 - beta1) * g
        top = tl.maximum(beta2 * tl.load(peak + at, live), tl.abs(g) + epsilon)
        tl.store(average + at, mean, live)
        tl.store(peak + at, top, live)
        tl.store(parameter + at, tl.load(parameter + at, live) - tl.load(step_size).to(tl.float32) * mean / top, live)


@triton.jit
def _updated(
    value: tl.tensor, mean: tl.tensor, second: tl.tensor, gradient: tl.tensor, step_size: tl.tensor,
    correction: tl.tensor, ADAMW: tl.constexpr, BETA1: tl.constexpr, BETA2: tl.constexpr,
) -> tuple:  # fmt: skip
    mean = mean * BETA1 + gradient * (1 - BETA1)
    if ADAMW:
        second = second * BETA2 + gradient * gradient * (1 - BETA2)
        divisor = tl.sqrt(second) * correction + EPSILON
    else:
        second = tl.maximum(second * BETA2, tl.abs(gradient) + EPSILON)
        divisor = second
    return value - step_size * mean / divisor, mean, second


@triton.jit
def _sum_of_tensor(by_block: tl.tensor, first_block: tl.tensor, tensor: tl.tensor) -> tl.tensor:
    total, end = tl.zeros([512], tl.float32), tl.load(first_block + tensor + 1)
    for start in range(tl.load(first_block + tensor), end, 512):
        block = start + tl.arange(0, 512)
        total += tl.load(by_block + block, block < end, other=0.0)
    return tl.sum(total, 0)


@kernel()
def block_dots_kernel(gradient: tl.tensor, master: tl.tensor, block_sums: tl.tensor, normalised_blocks: int) -> None:
    block = tl.program_id(0).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    g, v = tl.load(gradient + at).to(tl.float32), tl.load(master + at, block < normalised_blocks, other=0.0)
    tl.store(block_sums + block, tl.sum(g * g, 0))
    tl.store(block_sums + tl.num_programs(0) + block, tl.sum(g * v, 0))


@kernel()
def tensor_dots_kernel(block_sums: tl.tensor, first_block: tl.tensor, sums: tl.tensor, blocks: int) -> None:
    tensor, row = tl.program_id(0), tl.program_id(1)
    tl.store(sums + row * tl.num_programs(0) + tensor, _sum_of_tensor(block_sums + row * blocks, first_block, tensor))


@triton.jit
def _advance_counters(
    counters: tl.tensor, scale: tl.tensor, proceed: tl.tensor, finite_loss: tl.tensor, LOSS_SCALING: tl.constexpr
) -> None:
    step, updates, streak = tl.load(counters), tl.load(counters + 1), tl.where(proceed, 0, tl.load(counters + 2) + 1)
    longest_streak, bad_losses, clean = tl.load(counters + 3), tl.load(counters + 4), tl.load(counters + 5)
    loss_scale = tl.load(scale)
    tl.debug_barrier()  # every thread has read what one of them now overwrites
    tl.store(counters, step + 1)
    tl.store(counters + 1, updates + proceed.to(tl.int64))
    tl.store(counters + 2, streak)
    tl.store(counters + 3, tl.maximum(longest_streak, streak))
    tl.store(counters + 4, tl.where(finite_loss, 0, bad_losses + 1))
    if LOSS_SCALING:
        clean = tl.where(proceed, clean + 1, 0)
        loss_scale *= tl.where(proceed, tl.where(clean % GROW_AFTER == 0, 2.0, 1.0), 0.5)
        tl.store(counters + 5, clean)
        tl.store(scale, tl.minimum(tl.maximum(loss_scale, LOWEST_SCALE), HIGHEST_SCALE))


@kernel()
def factors_kernel(
    sums: tl.tensor, gains: tl.tensor, settings: tl.tensor, factors: tl.tensor, loss: tl.tensor, counters: tl.tensor,
    scale: tl.tensor, loss_sum: tl.tensor, progress: tl.tensor, schedule: tl.tensor, tensors: int, losses: int,
    steps: int, clip_groups: int, clip: float, ADAMW: tl.constexpr, BETA1: tl.constexpr, BETA2: tl.constexpr,
    LOSS_SCALING: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """reference.choose_factors, in one program."""
    i = tl.arange(0, N)
    live = i < tensors
    gg, gv = tl.load(sums + i, live, other=0.0), tl.load(sums + tensors + i, live, other=0.0)
    normalised = tl.load(settings + 2 * tensors + i, live, other=0.0) > 0
    vv, gain = tl.load(sums + 2 * tensors + i, normalised, other=1.0), tl.load(gains + i, normalised, other=1.0)
    stretch, along = gain / tl.sqrt(vv), gv / vv
    grad_gain = along * tl.sqrt(vv)
    across = gg - grad_gain * grad_gain
    squares = stretch * stretch * tl.where(across < 0, 0.0, across) + grad_gain * grad_gain
    mean_loss = 0.0
    for index in range(losses):
        mean_loss += tl.load(loss + index) / losses
    finite_loss = tl.abs(mean_loss) < INFINITY
    proceed = (tl.sum(squares, 0) < INFINITY) & finite_loss & (tl.load(counters + 6) == 0)

    unscale, clip_group = 1 / tl.load(scale), tl.load(settings + 3 * tensors + i, live, other=-1.0)
    grad_scale = tl.zeros([N], tl.float32) + unscale
    for group in range(clip_groups):
        norm = tl.sqrt(tl.sum(tl.where(clip_group == group, squares, 0.0), 0)) * unscale
        grad_scale *= tl.where(clip_group == group, tl.minimum(clip / (norm + 1e-6), 1.0), 1.0)
    step, taken = tl.load(counters), (tl.load(counters + 1) + 1).to(tl.float64)
    lr = tl.load(settings + i, live, other=0.0) * tl.load(schedule + tl.minimum(step, steps - 1))
    step_size = lr / (1 - tl.exp(taken * tl.log(tl.full([], BETA1, tl.float64)))).to(tl.float32)
    correction = tl.rsqrt((1 - tl.exp(taken * tl.log(tl.full([], BETA2, tl.float64)))).to(tl.float32))
    mean, second = tl.load(gains + tensors + i, live, other=0.0), tl.load(gains + 2 * tensors + i, live, other=0.0)
    gain, mean, second = _updated(
        gain, mean, second, grad_scale * grad_gain, step_size, correction, ADAMW, BETA1, BETA2
    )
    total_loss = tl.load(loss_sum) + tl.where(proceed, mean_loss, 0.0).to(tl.float64)

    _advance_counters(counters, scale, proceed, finite_loss, LOSS_SCALING)
    tl.store(loss_sum, total_loss)
    tl.store(progress, (step + 1).to(tl.float64) / steps)
    updating = tl.zeros([N], tl.float32) + proceed.to(tl.float32)
    tl.store(gains + i, gain, normalised & (updating > 0))
    tl.store(gains + tensors + i, mean, normalised & (updating > 0))
    tl.store(gains + 2 * tensors + i, second, normalised & (updating > 0))
    tl.store(factors + i, grad_scale * stretch, live)
    tl.store(factors + tensors + i, -grad_scale * stretch * along, live)
    tl.store(factors + 2 * tensors + i, step_size, live)
    tl.store(factors + 3 * tensors + i, 1 - lr * tl.load(settings + tensors + i, live, other=0.0), live)
    tl.store(factors + 4 * tensors + i, correction, live)
    tl.store(factors + 5 * tensors + i, updating, live)


@triton.jit
def _rounded(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """To nearest even in bfloat16, which Triton's interpreter would truncate."""
    if like.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(value == value, nearest, value)
    return value


@kernel()
def update_blocks_kernel(
    gradient: tl.tensor, master: tl.tensor, mean: tl.tensor, second: tl.tensor, working: tl.tensor, owner: tl.tensor,
    factors: tl.tensor, block_sums: tl.tensor, tensors: int, normalised_blocks: int, working_blocks: int,
    ADAMW: tl.constexpr, BETA1: tl.constexpr, BETA2: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    factors += tl.load(owner + block)
    v = tl.load(master + at)
    if tl.load(factors + 5 * tensors) > 0:
        g = tl.load(factors) * tl.load(gradient + at).to(tl.float32) + tl.load(factors + tensors) * v
        step_size, correction = tl.load(factors + 2 * tensors), tl.load(factors + 4 * tensors)
        v *= tl.load(factors + 3 * tensors)
        v, m, s = _updated(v, tl.load(mean + at), tl.load(second + at), g, step_size, correction, ADAMW, BETA1, BETA2)
        tl.store(master + at, v)
        tl.store(mean + at, m)
        tl.store(second + at, s)
    if block < normalised_blocks:
        tl.store(block_sums + 2 * tl.num_programs(0) + block, tl.sum(v * v, 0))
    elif block < working_blocks:
        tl.store(working + at, _rounded(v, working))


@kernel()
def normalise_kernel(
    master: tl.tensor, working: tl.tensor, owner: tl.tensor, first_block: tl.tensor, block_sums: tl.tensor,
    gains: tl.tensor, sums: tl.tensor, tensors: int, blocks: int,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    tensor, at = tl.load(owner + block), block * BLOCK + tl.arange(0, BLOCK)
    v, vv = tl.load(master + at), _sum_of_tensor(block_sums + 2 * blocks, first_block, tensor)
    tl.store(working + at, _rounded(v * (tl.load(gains + tensor) / tl.sqrt(vv)), working))
    tl.store(sums + 2 * tensors + tensor, vv, block == tl.load(first_block + tensor))


def adamax(
    parameter: Tensor, gradient: Tensor, average: Tensor, peak: Tensor, factor: Tensor, step_size: Tensor,
    beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    size, factor, step_size = parameter.numel(), factor.to(parameter.device), step_size.to(parameter.device)
    with torch.cuda.device_of(parameter):
        adamax_kernel[(triton.cdiv(size, constants.BLOCK),)](
            parameter, gradient, average, peak, factor, step_size, size, beta1, beta2, epsilon, num_warps=8
        )


def _rule(state: State) -> dict[str, float]:
    return {"ADAMW": state.adamw, "BETA1": state.betas[0], "BETA2": state.betas[1]}


def apply_factors(state: State, gradient: Tensor) -> None:
    blocks, tensors = len(state.master), state.gains.shape[1]
    with torch.cuda.device_of(gradient):
        update_blocks_kernel[(blocks,)](
            gradient, state.master, state.mean, state.second, state.working, state.owner, state.factors,
            state.block_sums, tensors, state.normalised_blocks, len(state.working), **_rule(state), num_warps=8,
        )  # fmt: skip
        if state.normalised_blocks:
            normalise_kernel[(state.normalised_blocks,)](
                state.master, state.working, state.owner, state.first_block, state.block_sums, state.gains,
                state.sums, tensors, blocks,
            )  # fmt: skip


def step(state: State, gradient: Tensor, loss: Tensor) -> None:
    blocks, tensors = len(state.master), state.gains.shape[1]
    with torch.cuda.device_of(gradient):
        block_dots_kernel[(blocks,)](gradient, state.master, state.block_sums, state.normalised_blocks)
        tensor_dots_kernel[(tensors, 2)](state.block_sums, state.first_block, state.sums, blocks)
        factors_kernel[(1,)](
            state.sums, state.gains, state.options, state.factors, loss, state.counters, state.scale, state.loss_sum,
            state.progress, state.schedule, tensors, len(loss), len(state.schedule),
            state.clip_groups if state.clip else 0, state.clip,
            **_rule(state), LOSS_SCALING=state.loss_scaling, N=triton.next_power_of_2(max(tensors, 32)),
        )  # fmt: skip
    apply_factors(state, gradient)
