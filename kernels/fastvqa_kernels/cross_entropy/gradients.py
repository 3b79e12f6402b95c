"""From the gradient of the head's product to those of its inputs."""

import torch
from torch import Tensor

from .._core.products import matmul

Gradients = tuple[Tensor, Tensor, Tensor]  # of x, the weight and the bias; empty where not needed


def scaled(x: Tensor, grad_output: Tensor | None) -> Tensor:
    return x if grad_output is None else (x * grad_output).to(x.dtype)


def gradients(
    grad_logits: Tensor, grad_output: Tensor | None, x: Tensor, weight: Tensor, needs: list[bool]
) -> Gradients:
    """`grad_output` [B, 1] scales the rows on the narrow side of each product, so `grad_logits` is only read."""
    d_x = matmul(grad_logits, weight) if needs[0] else x.new_empty(0)
    if needs[0] and grad_output is not None:
        d_x.mul_(grad_output)
    d_weight = matmul(grad_logits.T, scaled(x, grad_output)) if needs[1] else x.new_empty(0)
    if not needs[2]:
        return d_x, d_weight, x.new_empty(0, dtype=torch.float32)
    factors = x.new_ones(x.shape[0], 1) if grad_output is None else grad_output.to(x.dtype).contiguous()
    return d_x, d_weight, torch.mm(factors.T, grad_logits).float()


def fake_gradients(x: Tensor, weight: Tensor, needs: list[bool], weight_dtype: torch.dtype) -> Gradients:
    return (
        x.new_empty(x.shape if needs[0] else 0),
        x.new_empty(weight.shape if needs[1] else 0, dtype=weight_dtype),
        x.new_empty((1, weight.shape[0]) if needs[2] else 0, dtype=torch.float32),
    )


def by_input(
    needed: tuple[bool, ...], of_product: Gradients, grad_output: Tensor, nll: Tensor, d_margin: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients in the order of a loss operator's inputs: x, the weight, and the fields of `LossArgs`."""
    found: list[Tensor | None] = [None] * len(needed)
    for place, gradient in zip((0, 1, 4), of_product, strict=True):
        if needed[place]:
            found[place] = gradient
    for place, grad_logits in ((3, nll), (6, d_margin)):
        if needed[place]:
            found[place] = grad_output * grad_logits
    return tuple(found)
