"""The Adamax update with clipping folded in: each tensor is read and written once."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.backends import fused_on_cpu
from .._core.native import cpu
from . import reference


@torch.no_grad()
def adamax_step_(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    averages: Sequence[Tensor],
    peaks: Sequence[Tensor],
    *,
    factor: Tensor,  # 0-d; multiplies every gradient. If it is not finite, nothing changes.
    step_size: Tensor,  # 0-d; the learning rate over 1 − β₁ᵗ
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
) -> None:
    """Updates the parameters and their two moments in place, as torch.optim.Adamax does."""
    for tensors in zip(parameters, gradients, averages, peaks, strict=True):
        plain = all(t.dtype == torch.float32 and t.is_contiguous() for t in tensors)
        if torch.compiler.is_compiling() or not (plain and fused_on_cpu(tensors[0])):
            reference.update(*tensors, factor, step_size, *betas, epsilon)
        elif math.isfinite(scaling := factor.item()):
            cpu.adamax.default(*(t.view(-1) for t in tensors), scaling, step_size.item(), *betas, epsilon)
            torch.autograd.graph.increment_version(tensors[0])
