"""The Adamax update and the fused optimiser's step on the C++ kernels, which read float32 and bfloat16.

reference.py defines these functions, and state.py describes the buffers. The kernels' arguments are positional, since
keywords take longer to bind.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from .._core.native import cpu, widen_float16
from . import reference
from .state import EPSILON, SHOULD_UPDATE, V_DOT_V, State


def _flat(tensor: Tensor) -> Tensor:
    """Return a tensor as a contiguous vector: itself, a view of it or, if it is strided, a copy."""
    if tensor.dim() == 1:
        return tensor.contiguous()
    return tensor.ravel()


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
    grad_scale = factor.item()
    if not math.isfinite(grad_scale):
        return
    cpu.adamax.default(
        _flat(parameter), _flat(gradient), _flat(average), _flat(peak),
        grad_scale, step_size.item(),
        beta1, beta2, epsilon,
    )  # fmt: skip


def _gradient_vectors(gradient: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Return the flat gradient, or one gradient for each parameter, as vectors that the kernels read in place."""
    if isinstance(gradient, Tensor):
        gradient = [gradient]
    return [_flat(widen_float16(part)) for part in gradient]


def apply_factors(state: State, gradient: Tensor | Sequence[Tensor]) -> None:
    """Update the parameters, unless the factors skip this step, and write the working weights from them."""
    working = widen_float16(state.working)  # a float32 copy, if the working weights are in float16
    normalised_blocks = state.normalised_blocks
    cpu.update_blocks.default(
        state.master, state.first_moment, state.second_moment,  # updated in place
        _gradient_vectors(gradient),
        working,  # written, except for the normalised blocks
        state.owner, state.factors,
        state.block_sums[V_DOT_V], normalised_blocks,  # written for the normalised blocks
        state.adamw, *state.betas, EPSILON,
    )  # fmt: skip
    if normalised_blocks:
        state.sums[V_DOT_V] = reference.sum_by_parameter(state, state.block_sums[V_DOT_V])
        gain_over_norm = state.gains[0] / state.sums[V_DOT_V].sqrt()
        by_block = gain_over_norm[state.owner[:normalised_blocks]]
        cpu.scale_blocks.default(state.master[:normalised_blocks], by_block, working[:normalised_blocks])
    if working is not state.working:
        state.working.copy_(working)


def step(state: State, gradient: Tensor | Sequence[Tensor], loss: Tensor) -> None:
    """Take one step, given the working weights' gradient, flat or in parts, and the losses to average."""
    vectors = _gradient_vectors(gradient)
    if loss.dim():
        loss = loss.mean()
    cpu.block_dots.default(state.master, vectors, state.block_sums[:V_DOT_V], state.normalised_blocks)
    cpu.choose_factors.default(
        state.block_sums, state.owner, state.sums[V_DOT_V],  # the dot products
        state.options, state.schedule,
        loss, state.scale,
        state.gains, state.factors, state.counters, state.loss_sum, state.progress,  # written
        state.clip,
        state.adamw, *state.betas, EPSILON,
    )  # fmt: skip
    if state.loss_scaling:
        reference.update_scale(state, state.factors[SHOULD_UPDATE, 0] > 0)
    apply_factors(state, vectors)
