"""The Adamax update and the fused optimiser's step in Triton. reference.py has the same in plain PyTorch.

A fused step is five launches, and no sum depends on the order of atomics. G is a working weight's gradient and V its
parameter. state.py has the equations, and describes the buffers, after which the kernels' pointers are named.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_launch import kernel
from . import state as layout
from .state import State

# A kernel can read a global only if it is a constexpr.
INFINITY = tl.constexpr(float("inf"))
BLOCK = tl.constexpr(layout.BLOCK)
EPSILON = tl.constexpr(layout.EPSILON)
MIN_SCALE = tl.constexpr(layout.MIN_SCALE)
MAX_SCALE = tl.constexpr(layout.MAX_SCALE)
GROWTH_INTERVAL = tl.constexpr(layout.GROWTH_INTERVAL)
# The places in `counters`.
STEP, UPDATES, STREAK, LONGEST_STREAK, BAD_LOSSES, CLEAN, HELD = map(tl.constexpr, range(len(layout.COUNTERS)))
# The rows of the tables. Row 0 needs no offset: it is G·G, the learning rate, and the factor of G.
V_DOT_V = tl.constexpr(layout.V_DOT_V)
WEIGHT_DECAY = tl.constexpr(layout.WEIGHT_DECAY)
IS_NORMALISED = tl.constexpr(layout.IS_NORMALISED)
CLIP_GROUP = tl.constexpr(layout.CLIP_GROUP)
V_FACTOR = tl.constexpr(layout.V_FACTOR)
STEP_SIZE = tl.constexpr(layout.STEP_SIZE)
DECAY_FACTOR = tl.constexpr(layout.DECAY_FACTOR)
BIAS_CORRECTION = tl.constexpr(layout.BIAS_CORRECTION)
SHOULD_UPDATE = tl.constexpr(layout.SHOULD_UPDATE)


@kernel(aligned=["size"])
def adamax_kernel(
    parameter: tl.tensor,
    gradient: tl.tensor,
    average: tl.tensor,
    peak: tl.tensor,
    factor: tl.tensor,
    step_size: tl.tensor,
    size: tl.int64,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """Apply Adamax to one block of one parameter, unless `factor` is not finite."""
    grad_scale = tl.load(factor).to(tl.float32)
    if tl.abs(grad_scale) < INFINITY:
        offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        in_bounds = offset < size
        g = tl.load(gradient + offset, in_bounds) * grad_scale
        new_average = beta1 * tl.load(average + offset, in_bounds) + (1 - beta1) * g
        new_peak = tl.maximum(beta2 * tl.load(peak + offset, in_bounds), tl.abs(g) + epsilon)
        tl.store(average + offset, new_average, in_bounds)
        tl.store(peak + offset, new_peak, in_bounds)
        value = tl.load(parameter + offset, in_bounds)
        tl.store(parameter + offset, value - tl.load(step_size).to(tl.float32) * new_average / new_peak, in_bounds)


@triton.jit
def _updated(
    value: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    gradient: tl.tensor,
    step_size: tl.tensor,
    bias_correction: tl.tensor,
    ADAMW: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
) -> tuple:
    """Return the value and its two moments after one update by AdamW or Adamax."""
    first_moment = first_moment * BETA1 + gradient * (1 - BETA1)
    if ADAMW:
        second_moment = second_moment * BETA2 + gradient * gradient * (1 - BETA2)
        divisor = tl.sqrt(second_moment) * bias_correction + EPSILON
    else:
        second_moment = tl.maximum(second_moment * BETA2, tl.abs(gradient) + EPSILON)
        divisor = second_moment
    return value - step_size * first_moment / divisor, first_moment, second_moment


@triton.jit
def _sum_of_blocks(by_block: tl.tensor, first_block: tl.tensor, parameter: tl.tensor) -> tl.tensor:
    """Return the sum of `by_block` over the blocks of one parameter."""
    total = tl.zeros([512], tl.float32)
    end = tl.load(first_block + parameter + 1)
    for start in range(tl.load(first_block + parameter), end, 512):
        block = start + tl.arange(0, 512)
        total += tl.load(by_block + block, block < end, other=0.0)
    return tl.sum(total, 0)


@kernel()
def block_dots_kernel(gradient: tl.tensor, master: tl.tensor, block_sums: tl.tensor, normalised_blocks: int) -> None:
    """Write one block's G·G and G·V. Only a normalised block needs G·V, and the others get 0."""
    block = tl.program_id(0).to(tl.int64)
    blocks = tl.num_programs(0)
    offset = block * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gradient + offset).to(tl.float32)
    v = tl.load(master + offset, block < normalised_blocks, other=0.0)
    tl.store(block_sums + block, tl.sum(g * g, 0))
    tl.store(block_sums + blocks + block, tl.sum(g * v, 0))


@kernel()
def tensor_dots_kernel(block_sums: tl.tensor, first_block: tl.tensor, sums: tl.tensor, blocks: int) -> None:
    """Write one parameter's G·G (row 0) or G·V (row 1), from those of its blocks."""
    parameter = tl.program_id(0)
    row = tl.program_id(1)
    total = _sum_of_blocks(block_sums + row * blocks, first_block, parameter)
    tl.store(sums + row * tl.num_programs(0) + parameter, total)


@triton.jit
def _advance_counters(
    counters: tl.tensor, scale: tl.tensor, updated: tl.tensor, loss_is_finite: tl.tensor, LOSS_SCALING: tl.constexpr
) -> None:
    """Count a step, which was skipped unless `updated`, and adjust the loss scale."""
    step = tl.load(counters + STEP)
    updates = tl.load(counters + UPDATES)
    streak = tl.where(updated, 0, tl.load(counters + STREAK) + 1)
    longest_streak = tl.load(counters + LONGEST_STREAK)
    bad_losses = tl.load(counters + BAD_LOSSES)
    updates_in_a_row = tl.load(counters + CLEAN)
    loss_scale = tl.load(scale)
    tl.debug_barrier()  # every thread has read what one of them now overwrites

    tl.store(counters + STEP, step + 1)
    tl.store(counters + UPDATES, updates + updated.to(tl.int64))
    tl.store(counters + STREAK, streak)
    tl.store(counters + LONGEST_STREAK, tl.maximum(longest_streak, streak))
    tl.store(counters + BAD_LOSSES, tl.where(loss_is_finite, 0, bad_losses + 1))
    if LOSS_SCALING:
        updates_in_a_row = tl.where(updated, updates_in_a_row + 1, 0)
        growth = tl.where(updates_in_a_row % GROWTH_INTERVAL == 0, 2.0, 1.0)
        loss_scale *= tl.where(updated, growth, 0.5)
        tl.store(counters + CLEAN, updates_in_a_row)
        tl.store(scale, tl.minimum(tl.maximum(loss_scale, MIN_SCALE), MAX_SCALE))


@triton.jit
def _one_minus_power(BETA: tl.constexpr, exponent: tl.tensor) -> tl.tensor:
    """Return 1 − BETA**exponent. It is computed in float64, since the power may be close to 1."""
    return (1 - tl.exp(exponent * tl.log(tl.full([], BETA, tl.float64)))).to(tl.float32)


@kernel()
def factors_kernel(
    sums: tl.tensor,
    gains: tl.tensor,
    settings: tl.tensor,  # `State.options`; Triton's launcher reserves that name
    factors: tl.tensor,
    losses: tl.tensor,  # [loss_count]
    counters: tl.tensor,
    scale: tl.tensor,
    loss_sum: tl.tensor,
    progress: tl.tensor,
    schedule: tl.tensor,  # [steps]
    N: int,  # the number of parameters
    loss_count: int,
    steps: int,
    clip_groups: int,  # 0 for no clipping
    clip: float,
    ADAMW: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    LOSS_SCALING: tl.constexpr,
    LANES: tl.constexpr,  # a power of two, at least N
) -> None:
    """Choose every parameter's factors, update the gains and advance the counters, all in one program."""
    parameter = tl.arange(0, LANES)
    in_bounds = parameter < N
    g_dot_g = tl.load(sums + parameter, in_bounds, other=0.0)
    g_dot_v = tl.load(sums + N + parameter, in_bounds, other=0.0)
    is_normalised = tl.load(settings + IS_NORMALISED * N + parameter, in_bounds, other=0.0) > 0
    v_dot_v = tl.load(sums + V_DOT_V * N + parameter, is_normalised, other=1.0)
    gain = tl.load(gains + parameter, is_normalised, other=1.0)

    # dL/dV = gain_over_norm·(G − projection·V). Without weight normalisation that is G itself.
    gain_over_norm = gain / tl.sqrt(v_dot_v)
    projection = g_dot_v / v_dot_v
    grad_gain = projection * tl.sqrt(v_dot_v)
    orthogonal = g_dot_g - grad_gain * grad_gain  # the squared norm of G's part at right angles to V
    squared_norms = gain_over_norm * gain_over_norm * tl.where(orthogonal < 0, 0.0, orthogonal) + grad_gain * grad_gain
    mean_loss = 0.0
    for index in range(loss_count):
        mean_loss += tl.load(losses + index) / loss_count
    loss_is_finite = tl.abs(mean_loss) < INFINITY
    should_update = (tl.sum(squared_norms, 0) < INFINITY) & loss_is_finite & (tl.load(counters + HELD) == 0)

    inverse_scale = 1 / tl.load(scale)
    clip_group = tl.load(settings + CLIP_GROUP * N + parameter, in_bounds, other=-1.0)
    grad_scale = tl.zeros([LANES], tl.float32) + inverse_scale
    for group in range(clip_groups):
        group_norm = tl.sqrt(tl.sum(tl.where(clip_group == group, squared_norms, 0.0), 0)) * inverse_scale
        grad_scale *= tl.where(clip_group == group, tl.minimum(clip / (group_norm + 1e-6), 1.0), 1.0)

    step = tl.load(counters + STEP)
    update_number = (tl.load(counters + UPDATES) + 1).to(tl.float64)
    lr = tl.load(settings + parameter, in_bounds, other=0.0) * tl.load(schedule + tl.minimum(step, steps - 1))
    step_size = lr / _one_minus_power(BETA1, update_number)
    bias_correction = tl.rsqrt(_one_minus_power(BETA2, update_number))
    first_moment = tl.load(gains + N + parameter, in_bounds, other=0.0)
    second_moment = tl.load(gains + 2 * N + parameter, in_bounds, other=0.0)
    gain, first_moment, second_moment = _updated(
        gain, first_moment, second_moment, grad_scale * grad_gain, step_size, bias_correction, ADAMW, BETA1, BETA2
    )
    new_loss_sum = tl.load(loss_sum) + tl.where(should_update, mean_loss, 0.0).to(tl.float64)

    _advance_counters(counters, scale, should_update, loss_is_finite, LOSS_SCALING)  # its barrier precedes all stores
    tl.store(loss_sum, new_loss_sum)
    tl.store(progress, (step + 1).to(tl.float64) / steps)
    update_flags = tl.zeros([LANES], tl.float32) + should_update.to(tl.float32)
    updates_gain = is_normalised & (update_flags > 0)
    tl.store(gains + parameter, gain, updates_gain)
    tl.store(gains + N + parameter, first_moment, updates_gain)
    tl.store(gains + 2 * N + parameter, second_moment, updates_gain)
    tl.store(factors + parameter, grad_scale * gain_over_norm, in_bounds)
    tl.store(factors + V_FACTOR * N + parameter, -grad_scale * gain_over_norm * projection, in_bounds)
    tl.store(factors + STEP_SIZE * N + parameter, step_size, in_bounds)
    weight_decay = tl.load(settings + WEIGHT_DECAY * N + parameter, in_bounds, other=0.0)
    tl.store(factors + DECAY_FACTOR * N + parameter, 1 - lr * weight_decay, in_bounds)
    tl.store(factors + BIAS_CORRECTION * N + parameter, bias_correction, in_bounds)
    tl.store(factors + SHOULD_UPDATE * N + parameter, update_flags, in_bounds)


@triton.jit
def _rounded_for(value: tl.tensor, destination: tl.tensor) -> tl.tensor:
    """Round to nearest even if the destination holds bfloat16, where Triton's interpreter would truncate."""
    if destination.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(value == value, nearest, value)  # keeps NaN
    return value


@kernel()
def update_blocks_kernel(
    gradient: tl.tensor,
    master: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    working: tl.tensor,
    owner: tl.tensor,
    factors: tl.tensor,
    block_sums: tl.tensor,
    N: int,  # the number of parameters
    normalised_blocks: int,
    working_blocks: int,
    ADAMW: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
) -> None:
    """Update one block of the parameters. Then write its V·V if it is normalised, and otherwise its working weights."""
    block = tl.program_id(0).to(tl.int64)
    offset = block * BLOCK + tl.arange(0, BLOCK)
    factors += tl.load(owner + block)  # now this parameter's column
    v = tl.load(master + offset)
    if tl.load(factors + SHOULD_UPDATE * N) > 0:
        d_v = tl.load(factors) * tl.load(gradient + offset).to(tl.float32) + tl.load(factors + V_FACTOR * N) * v
        step_size = tl.load(factors + STEP_SIZE * N)
        bias_correction = tl.load(factors + BIAS_CORRECTION * N)
        v *= tl.load(factors + DECAY_FACTOR * N)
        first = tl.load(first_moment + offset)
        second = tl.load(second_moment + offset)
        v, first, second = _updated(v, first, second, d_v, step_size, bias_correction, ADAMW, BETA1, BETA2)
        tl.store(master + offset, v)
        tl.store(first_moment + offset, first)
        tl.store(second_moment + offset, second)
    if block < normalised_blocks:
        tl.store(block_sums + V_DOT_V * tl.num_programs(0) + block, tl.sum(v * v, 0))
    elif block < working_blocks:
        tl.store(working + offset, _rounded_for(v, working))


@kernel()
def normalise_kernel(
    master: tl.tensor,
    working: tl.tensor,
    owner: tl.tensor,
    first_block: tl.tensor,
    block_sums: tl.tensor,
    gains: tl.tensor,
    sums: tl.tensor,
    N: int,  # the number of parameters
    blocks: int,
) -> None:
    """Write one block of a working weight as gain·V/‖V‖. A parameter's first block also stores its V·V."""
    block = tl.program_id(0).to(tl.int64)
    parameter = tl.load(owner + block)
    offset = block * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(master + offset)
    v_dot_v = _sum_of_blocks(block_sums + V_DOT_V * blocks, first_block, parameter)
    gain_over_norm = tl.load(gains + parameter) / tl.sqrt(v_dot_v)
    tl.store(working + offset, _rounded_for(v * gain_over_norm, working))
    tl.store(sums + V_DOT_V * N + parameter, v_dot_v, block == tl.load(first_block + parameter))


def adamax(
    parameter: Tensor,
    gradient: Tensor,
    average: Tensor,
    peak: Tensor,
    factor: Tensor,
    step_size: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """Update one contiguous float32 parameter and its two moments in place, unless `factor` is not finite."""
    size = parameter.numel()
    with torch.cuda.device_of(parameter):
        adamax_kernel[(triton.cdiv(size, layout.BLOCK),)](
            parameter=parameter,
            gradient=gradient,
            average=average,
            peak=peak,
            factor=factor.to(parameter.device),
            step_size=step_size.to(parameter.device),
            size=size,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            num_warps=8,
        )


def _rule_constants(state: State) -> dict[str, float]:
    return {"ADAMW": state.adamw, "BETA1": state.betas[0], "BETA2": state.betas[1]}


def apply_factors(state: State, gradient: Tensor) -> None:
    """Update the parameters, unless the factors skip this step, and write the working weights from them."""
    blocks = len(state.master)
    parameters = state.gains.shape[1]
    with torch.cuda.device_of(gradient):
        update_blocks_kernel[(blocks,)](
            gradient=gradient,
            master=state.master,
            first_moment=state.first_moment,
            second_moment=state.second_moment,
            working=state.working,
            owner=state.owner,
            factors=state.factors,
            block_sums=state.block_sums,
            N=parameters,
            normalised_blocks=state.normalised_blocks,
            working_blocks=len(state.working),
            **_rule_constants(state),
            num_warps=8,
        )
        if state.normalised_blocks:
            normalise_kernel[(state.normalised_blocks,)](
                master=state.master,
                working=state.working,
                owner=state.owner,
                first_block=state.first_block,
                block_sums=state.block_sums,
                gains=state.gains,
                sums=state.sums,
                N=parameters,
                blocks=blocks,
            )


def step(state: State, gradient: Tensor, loss: Tensor) -> None:
    """Take one step, given the working weights' gradient [blocks, BLOCK] and a vector of losses to average."""
    blocks = len(state.master)
    parameters = state.gains.shape[1]
    with torch.cuda.device_of(gradient):
        block_dots_kernel[(blocks,)](
            gradient=gradient,
            master=state.master,
            block_sums=state.block_sums,
            normalised_blocks=state.normalised_blocks,
        )
        tensor_dots_kernel[(parameters, 2)](
            block_sums=state.block_sums, first_block=state.first_block, sums=state.sums, blocks=blocks
        )
        factors_kernel[(1,)](
            sums=state.sums,
            gains=state.gains,
            settings=state.options,
            factors=state.factors,
            losses=loss,
            counters=state.counters,
            scale=state.scale,
            loss_sum=state.loss_sum,
            progress=state.progress,
            schedule=state.schedule,
            N=parameters,
            loss_count=len(loss),
            steps=len(state.schedule),
            clip_groups=state.clip_groups if state.clip else 0,
            clip=state.clip,
            **_rule_constants(state),
            LOSS_SCALING=state.loss_scaling,
            LANES=triton.next_power_of_2(max(parameters, 32)),
        )
    apply_factors(state, gradient)
