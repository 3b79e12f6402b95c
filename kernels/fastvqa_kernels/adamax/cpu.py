"""The updates on the C++ kernels, which read float32 and bfloat16."""

import math
from collections.abc import Sequence

from torch import Tensor

from .._core.native import cpu, widen_float16
from . import reference
from .state import EPSILON, State


def _flat(tensor: Tensor) -> Tensor:
    """Return a tensor as a contiguous vector: itself, a view of it or, if it is strided, a copy."""
    return tensor.contiguous() if tensor.dim() == 1 else tensor.ravel()


def adamax(
    parameter: Tensor, gradient: Tensor, average: Tensor, peak: Tensor, factor: Tensor, step_size: Tensor,
    beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    if math.isfinite(grad_scale := factor.item()):
        flat = map(_flat, (parameter, gradient, average, peak))
        cpu.adamax.default(*flat, grad_scale, step_size.item(), beta1, beta2, epsilon)


def _pieces(gradient: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """The gradient may also come as each tensor's own, which are read where they lie."""
    return [_flat(widen_float16(piece)) for piece in ([gradient] if isinstance(gradient, Tensor) else gradient)]


def apply_factors(state: State, gradient: Tensor | Sequence[Tensor]) -> None:
    working, normalised = widen_float16(state.working), state.normalised_blocks
    cpu.update_blocks.default(
        state.master, state.mean, state.second, _pieces(gradient), working, state.owner, state.factors,
        state.block_sums[2], normalised, state.adamw, *state.betas, EPSILON,
    )  # fmt: skip
    if normalised:
        state.sums[2] = reference.by_tensor(state, state.block_sums[2])
        stretch = (state.gains[0] / state.sums[2].sqrt())[state.owner[:normalised]]
        cpu.scale_blocks.default(state.master[:normalised], stretch, working[:normalised])
    if working is not state.working:
        state.working.copy_(working)


def step(state: State, gradient: Tensor | Sequence[Tensor], loss: Tensor) -> None:
    pieces = _pieces(gradient)
    loss = loss.mean() if loss.dim() else loss
    cpu.block_dots.default(state.master, pieces, state.block_sums[:2], state.normalised_blocks)
    cpu.choose_factors.default(
        state.block_sums, state.owner, state.sums[2], state.options, state.schedule, loss, state.scale,
        state.gains, state.factors, state.counters, state.loss_sum, state.progress, state.clip, state.adamw,
        *state.betas, EPSILON,
    )  # fmt: skip
    if state.loss_scaling:
        reference.update_scale(state, state.factors[5, 0] > 0)
    apply_factors(state, pieces)
