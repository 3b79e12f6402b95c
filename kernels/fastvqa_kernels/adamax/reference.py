"""The Adamax update in plain PyTorch, with no host synchronisation. On a GPU, torch.compile fuses it."""

import torch
from torch import Tensor


def update(
    parameter: Tensor, gradient: Tensor, average: Tensor, peak: Tensor, factor: Tensor, step_size: Tensor,
    beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    gradient, proceed = gradient * factor, factor.isfinite()
    average.copy_(torch.where(proceed, beta1 * average + (1 - beta1) * gradient, average))
    peak.copy_(torch.where(proceed, torch.maximum(beta2 * peak, gradient.abs() + epsilon), peak))
    parameter.sub_(torch.where(proceed, step_size * average / peak, 0))
