"""The updates on the C++ kernels, which read float32 and bfloat16. The few numbers per tensor are left to PyTorch."""

import math

from torch import Tensor

from .._core.native import cpu, readable
from . import reference
from .state import EPSILON, State


def adamax(
    parameter: Tensor, gradient: Tensor, average: Tensor, peak: Tensor, factor: Tensor, step_size: Tensor,
    beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    if math.isfinite(grad_scale := factor.item()):
        flat = (tensor.view(-1) for tensor in (parameter, gradient, average, peak))
        cpu.adamax.default(*flat, grad_scale, step_size.item(), beta1, beta2, epsilon)


def apply_factors(state: State, gradient: Tensor) -> None:
    working, normalised = readable(state.working), state.normalised_blocks
    cpu.update_blocks.default(
        state.master, state.mean, state.second, readable(gradient), working, state.owner, state.factors,
        state.block_sums[2], normalised, state.adamw, *state.betas, EPSILON,
    )  # fmt: skip
    state.sums[2] = reference.by_tensor(state, state.block_sums[2])
    stretch = (state.gains[0] / state.sums[2].sqrt())[state.owner[:normalised]]
    cpu.scale_blocks.default(state.master[:normalised], stretch, working[:normalised])
    if working is not state.working:
        state.working.copy_(working)


def step(state: State, gradient: Tensor, loss: Tensor) -> None:
    gradient = readable(gradient)
    cpu.block_dots.default(gradient, state.master, state.block_sums[:2], state.normalised_blocks)
    reference.choose_factors(state, loss)
    apply_factors(state, gradient)
