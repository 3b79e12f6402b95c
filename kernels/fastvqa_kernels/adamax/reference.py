"""The Adamax update and the fused optimiser's step in plain PyTorch, with no host synchronisation.

G is a working weight's gradient and V its parameter. state.py has the equations, and describes the buffers.
"""

import torch
from torch import Tensor

from .state import (
    COUNTERS,
    EPSILON,
    G_DOT_G,
    G_DOT_V,
    GROWTH_INTERVAL,
    IS_NORMALISED,
    MAX_SCALE,
    MIN_SCALE,
    V_DOT_V,
    State,
)

_BLOCKS_AT_ONCE = 4096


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
    """Update one parameter and its two moments in place, unless `factor` is not finite. See `adamax_step_`."""
    gradient = gradient * factor
    should_update = factor.isfinite()
    average.copy_(torch.where(should_update, beta1 * average + (1 - beta1) * gradient, average))
    peak.copy_(torch.where(should_update, torch.maximum(beta2 * peak, gradient.abs() + epsilon), peak))
    parameter.sub_(torch.where(should_update, step_size * average / peak, 0))


def _update_(
    state: State,
    value: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    *,
    gradient: Tensor,
    step_size: Tensor,
    decay_factor: Tensor | float,
    bias_correction: Tensor,
    should_update: Tensor,
) -> None:
    """Apply Adamax or AdamW to a value and its moments in place, where `should_update` is true."""
    beta1, beta2 = state.betas
    first_moment.copy_(torch.where(should_update, beta1 * first_moment + (1 - beta1) * gradient, first_moment))
    if state.adamw:
        mean_square = beta2 * second_moment + (1 - beta2) * gradient**2
        second_moment.copy_(torch.where(should_update, mean_square, second_moment))
        divisor = second_moment.sqrt() * bias_correction + EPSILON
    else:
        infinity_norm = torch.maximum(beta2 * second_moment, gradient.abs() + EPSILON)
        second_moment.copy_(torch.where(should_update, infinity_norm, second_moment))
        divisor = second_moment
    value.copy_(torch.where(should_update, decay_factor * value - step_size * first_moment / divisor, value))


def sum_by_parameter(state: State, by_block: Tensor) -> Tensor:
    """Sum values [..., blocks] over each parameter's blocks, giving [..., N] in float64."""
    total = by_block.new_zeros(*by_block.shape[:-1], len(state.first_block) - 1, dtype=torch.float64)
    return total.index_add_(-1, state.owner, by_block.double())


def choose_factors(state: State, loss: Tensor) -> None:
    """Fill `state.factors` from the blocks' dot products, update the gains and advance the counters."""
    step, updates, *_, held = state.counters
    lr, weight_decay, is_normalised, clip_group = state.options
    gain, gain_first_moment, gain_second_moment = state.gains
    g_dot_g, g_dot_v = sum_by_parameter(state, state.block_sums[:V_DOT_V])
    v_dot_v = state.sums[V_DOT_V]
    loss = loss.mean()

    # dL/dV = gain_over_norm·(G − projection·V). Without weight normalisation that is G itself.
    gain_over_norm = torch.where(is_normalised > 0, gain / v_dot_v.sqrt(), 1)
    projection = torch.where(is_normalised > 0, g_dot_v / v_dot_v, 0)
    grad_gain = projection * v_dot_v.sqrt()
    squared_norms = gain_over_norm**2 * (g_dot_g - grad_gain**2).clamp_min(0) + grad_gain**2
    should_update = squared_norms.sum().isfinite() & loss.isfinite() & (held == 0)

    grad_scale = (1 / state.scale).expand_as(lr)
    if state.clip:
        group_norm = ((clip_group[:, None] == clip_group) * squared_norms).sum(1).sqrt() * grad_scale
        clip_factor = (state.clip / (group_norm + 1e-6)).clamp_max(1)
        grad_scale = grad_scale * torch.where(clip_group < 0, 1, clip_factor).float()

    lr = lr * state.schedule.take(step.clamp_max(len(state.schedule) - 1))
    update_number = updates.double() + 1
    step_size = lr / (1 - state.betas[0] ** update_number)
    bias_correction = (1 - state.betas[1] ** update_number).rsqrt()
    _update_(
        state,
        gain,
        gain_first_moment,
        gain_second_moment,
        gradient=grad_scale * grad_gain,
        step_size=step_size,
        decay_factor=1,
        bias_correction=bias_correction,
        should_update=should_update,
    )

    g_factor = grad_scale * gain_over_norm
    v_factor = -grad_scale * gain_over_norm * projection
    decay_factor = 1 - lr * weight_decay
    factors = g_factor, v_factor, step_size, decay_factor, bias_correction, should_update
    for row, factor in zip(state.factors, factors, strict=True):
        row.copy_(factor)
    _advance_counters(state, loss, should_update)


def _advance_counters(state: State, loss: Tensor, updated: Tensor) -> None:
    """Count a step, which was skipped unless `updated`. Multiplying by a condition resets a counter on the device."""
    step, updates, streak, longest_streak, bad_losses, *_ = state.counters
    step.add_(1)
    updates.add_(updated)
    bad_losses.add_(1).mul_(~loss.isfinite())
    streak.add_(1).mul_(~updated)
    longest_streak.clamp_min_(streak)
    state.loss_sum.add_(torch.where(updated, loss, 0))
    state.progress.copy_(step.double() / len(state.schedule))
    if state.loss_scaling:
        update_scale(state, updated)


def update_scale(state: State, updated: Tensor) -> None:
    """Halve the loss scale after a skipped step, and double it after each `GROWTH_INTERVAL` updates in a row."""
    updates_in_a_row = state.counters[COUNTERS.index("clean")]
    updates_in_a_row.add_(1).mul_(updated)
    growth = torch.where(updates_in_a_row % GROWTH_INTERVAL == 0, 2.0, 1.0)
    state.scale.mul_(torch.where(updated, growth, 0.5)).clamp_(MIN_SCALE, MAX_SCALE)


def _chunks(blocks: int) -> list[slice]:
    """Split the blocks into chunks, so that a large model's temporaries stay small."""
    return [slice(start, min(start + _BLOCKS_AT_ONCE, blocks)) for start in range(0, blocks, _BLOCKS_AT_ONCE)]


def apply_factors(state: State, gradient: Tensor) -> None:
    """Update the parameters, unless the factors skip this step, and write the working weights from them."""
    for chunk in _chunks(len(state.master)):
        factors = state.factors[:, state.owner[chunk], None]
        g_factor, v_factor, step_size, decay_factor, bias_correction, should_update = factors
        value = state.master[chunk]
        _update_(
            state,
            value,
            state.first_moment[chunk],
            state.second_moment[chunk],
            gradient=g_factor * gradient[chunk] + v_factor * value,
            step_size=step_size,
            decay_factor=decay_factor,
            bias_correction=bias_correction,
            should_update=should_update > 0,
        )
        state.block_sums[V_DOT_V, chunk] = value.square().sum(1)
    state.sums[V_DOT_V] = sum_by_parameter(state, state.block_sums[V_DOT_V])

    gain_over_norm = torch.where(state.options[IS_NORMALISED] > 0, state.gains[0] / state.sums[V_DOT_V].sqrt(), 1)
    for chunk in _chunks(len(state.working)):
        state.working[chunk] = state.master[chunk] * gain_over_norm[state.owner[chunk], None]


def step(state: State, gradient: Tensor, loss: Tensor) -> None:
    """Take one step, given the working weights' gradient [blocks, BLOCK] and the losses to average."""
    for chunk in _chunks(len(state.master)):
        state.block_sums[G_DOT_G, chunk] = gradient[chunk].float().square().sum(1)
        state.block_sums[G_DOT_V, chunk] = (gradient[chunk] * state.master[chunk]).sum(1)
    choose_factors(state, loss)
    apply_factors(state, gradient)
