"""The Adamax update with clipping folded in: each tensor is read and written once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.backends import backend_module, choose_backend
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
    for parameter, gradient, average, peak in zip(parameters, gradients, averages, peaks, strict=True):
        if not parameter.shape == gradient.shape == average.shape == peak.shape:
            raise ValueError(f"a parameter of shape {list(parameter.shape)} needs a gradient and moments of that shape")
        backend = choose_backend(parameter, gradient, average, peak)
        if backend == "reference" or torch.compiler.is_compiling():  # the compiler fuses the reference itself
            reference.adamax(parameter, gradient, average, peak, factor, step_size, *betas, epsilon)
            continue
        tensors = [tensor.float().contiguous() for tensor in (parameter, gradient, average, peak)]
        backend_module("adamax", backend).adamax(*tensors, factor, step_size, *betas, epsilon)
        for original, updated in ((parameter, tensors[0]), (average, tensors[2]), (peak, tensors[3])):
            if updated is not original:
                original.copy_(updated)
        torch.autograd.graph.increment_version(parameter)
