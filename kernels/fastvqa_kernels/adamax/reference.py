"""The updates in plain PyTorch, with no host synchronisation. state.py has the equations of the fused step."""

import torch
from torch import Tensor

from .state import COUNTERS, EPSILON, GROW_AFTER, HIGHEST_SCALE, LOWEST_SCALE, State

_BLOCKS_AT_ONCE = 4096


def adamax(
    parameter: Tensor, gradient: Tensor, average: Tensor, peak: Tensor, factor: Tensor, step_size: Tensor,
    beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    gradient, proceed = gradient * factor, factor.isfinite()
    average.copy_(torch.where(proceed, beta1 * average + (1 - beta1) * gradient, average))
    peak.copy_(torch.where(proceed, torch.maximum(beta2 * peak, gradient.abs() + epsilon), peak))
    parameter.sub_(torch.where(proceed, step_size * average / peak, 0))


def _update(
    value: Tensor, mean: Tensor, second: Tensor, gradient: Tensor, step_size: Tensor, kept: Tensor | float,
    correction: Tensor, proceed: Tensor, state: State,
) -> None:  # fmt: skip
    beta1, beta2 = state.betas
    mean.copy_(torch.where(proceed, beta1 * mean + (1 - beta1) * gradient, mean))
    if state.adamw:
        second.copy_(torch.where(proceed, beta2 * second + (1 - beta2) * gradient**2, second))
    else:
        second.copy_(torch.where(proceed, torch.maximum(beta2 * second, gradient.abs() + EPSILON), second))
    divisor = second.sqrt() * correction + EPSILON if state.adamw else second
    value.copy_(torch.where(proceed, kept * value - step_size * mean / divisor, value))


def by_tensor(state: State, by_block: Tensor) -> Tensor:
    """Sums [..., blocks] into [..., N]."""
    total = by_block.new_zeros(*by_block.shape[:-1], len(state.first_block) - 1, dtype=torch.float64)
    return total.index_add_(-1, state.owner, by_block.double())


def choose_factors(state: State, loss: Tensor) -> None:
    """From the blocks' sums: decides the step, updates the gains and advances the counters."""
    step, updates, streak, longest_streak, bad_losses, _, held = state.counters
    lr, weight_decay, normalised, clip_group = state.options
    (gg, gv), vv, loss = by_tensor(state, state.block_sums[:2]), state.sums[2], loss.mean()
    stretch = torch.where(normalised > 0, state.gains[0] / vv.sqrt(), 1)
    along = torch.where(normalised > 0, gv / vv, 0)
    grad_gain = along * vv.sqrt()
    squares = stretch**2 * (gg - grad_gain**2).clamp_min(0) + grad_gain**2
    proceed = squares.sum().isfinite() & loss.isfinite() & (held == 0)

    grad_scale = (1 / state.scale).expand_as(lr)
    if state.clip:
        norm = ((clip_group[:, None] == clip_group) * squares).sum(1).sqrt() * grad_scale
        grad_scale = grad_scale * torch.where(clip_group < 0, 1, (state.clip / (norm + 1e-6)).clamp_max(1)).float()
    lr, taken = lr * state.schedule.take(step.clamp_max(len(state.schedule) - 1)), updates.double() + 1
    step_size, correction = lr / (1 - state.betas[0] ** taken), (1 - state.betas[1] ** taken).rsqrt()
    gain, gain_mean, gain_second = state.gains
    _update(gain, gain_mean, gain_second, grad_scale * grad_gain, step_size, 1, correction, proceed, state)
    factors = grad_scale * stretch, -grad_scale * stretch * along, step_size, 1 - lr * weight_decay, correction, proceed
    for row, factor in zip(state.factors, factors, strict=True):
        row.copy_(factor)

    step.add_(1)
    updates.add_(proceed)
    bad_losses.add_(1).mul_(~loss.isfinite())
    longest_streak.clamp_min_(streak.add_(1).mul_(~proceed))
    state.loss_sum.add_(torch.where(proceed, loss, 0))
    state.progress.copy_(step.double() / len(state.schedule))
    if state.loss_scaling:
        update_scale(state, proceed)


def update_scale(state: State, proceed: Tensor) -> None:
    grow = state.counters[COUNTERS.index("clean")].add_(1).mul_(proceed) % GROW_AFTER == 0
    state.scale.mul_(torch.where(proceed, torch.where(grow, 2.0, 1.0), 0.5)).clamp_(LOWEST_SCALE, HIGHEST_SCALE)


def _pieces(blocks: int) -> list[slice]:
    """So that a large model's temporaries stay small."""
    return [slice(start, min(start + _BLOCKS_AT_ONCE, blocks)) for start in range(0, blocks, _BLOCKS_AT_ONCE)]


def apply_factors(state: State, gradient: Tensor) -> None:
    """Updates the weights, if the factors say so, and writes the working weights."""
    for rows in _pieces(len(state.master)):
        of_gradient, of_value, step_size, kept, correction, proceed = state.factors[:, state.owner[rows], None]
        value, mean, second = state.master[rows], state.mean[rows], state.second[rows]
        whole_gradient = of_gradient * gradient[rows] + of_value * value
        _update(value, mean, second, whole_gradient, step_size, kept, correction, proceed > 0, state)
        state.block_sums[2, rows] = value.square().sum(1)
    state.sums[2] = by_tensor(state, state.block_sums[2])
    stretch = torch.where(state.options[2] > 0, state.gains[0] / state.sums[2].sqrt(), 1)
    for rows in _pieces(len(state.working)):
        state.working[rows] = state.master[rows] * stretch[state.owner[rows], None]


def step(state: State, gradient: Tensor, loss: Tensor) -> None:
    for rows in _pieces(len(state.master)):
        state.block_sums[0, rows] = gradient[rows].float().square().sum(1)
        state.block_sums[1, rows] = (gradient[rows] * state.master[rows]).sum(1)
    choose_factors(state, loss)
    apply_factors(state, gradient)
