"""From the gradient of the head's product to those of its inputs."""

import torch
from torch import Tensor

from .._core.products import matmul
from .._core.registration import Saved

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


def by_input(of_product: Gradients, grad_output: Tensor, saved: Saved) -> dict[str, Tensor]:
    gradients = dict(zip(("x", "weight", "table"), of_product, strict=True))
    if "score" in saved.needs:
        gradients["score"] = grad_output * saved.nll
    if "target_margin" in saved.needs:
        gradients["target_margin"] = grad_output * saved.d_margin
    return gradients
