"""The Adamax update with clipping folded in, so that each tensor is read and written once."""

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
    factor: Tensor,
    step_size: Tensor,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
) -> None:
    """Update parameters and their two moments in place, as `torch.optim.Adamax` does.

    Args:
        parameters: The tensors to update.
        gradients: Each parameter's gradient, in its shape.
        averages: Each parameter's first moment, in its shape. torch calls it `exp_avg`.
        peaks: Each parameter's infinity norm, in its shape. torch calls it `exp_inf`.
        factor: A 0-d tensor that multiplies every gradient, as for clipping. If it is not finite, nothing changes.
        step_size: A 0-d tensor: the learning rate over 1 − β₁ᵗ at step t.
        betas: The decay rates β₁ and β₂ of the two moments.
        epsilon: Added to each gradient's magnitude, so that no update divides by 0.

    Raises:
        ValueError: If the four sequences differ in length, or a parameter's four tensors in shape or device.
    """
    for parameter, gradient, average, peak in zip(parameters, gradients, averages, peaks, strict=True):
        if not parameter.shape == gradient.shape == average.shape == peak.shape:
            raise ValueError(f"a parameter of shape {list(parameter.shape)} needs a gradient and moments of that shape")
        backend = choose_backend(parameter, gradient, average, peak)
        if backend == "reference" or torch.compiler.is_compiling():  # the compiler fuses the reference itself
            reference.adamax(parameter, gradient, average, peak, factor, step_size, *betas, epsilon)
            continue

        # The kernels take contiguous float32. Any other tensor is updated as a copy, which is then copied back.
        new_parameter = parameter.float().contiguous()
        gradient = gradient.float().contiguous()
        new_average = average.float().contiguous()
        new_peak = peak.float().contiguous()
        kernels = backend_module("adamax", backend)
        kernels.adamax(new_parameter, gradient, new_average, new_peak, factor, step_size, *betas, epsilon)
        for original, updated in ((parameter, new_parameter), (average, new_average), (peak, new_peak)):
            if updated is not original:
                original.copy_(updated)
        torch.autograd.graph.increment_version(parameter)  # autograd did not see the kernel write
