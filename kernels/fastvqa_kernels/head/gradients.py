"""From the gradient of the head's product to those of its inputs."""

import torch
from torch import Tensor

from ..products import matmul

Gradients = tuple[Tensor, Tensor, Tensor]  # of x, the weight and the bias; empty where not needed


def scaled(x: Tensor, upstream: Tensor | None) -> Tensor:
    return x if upstream is None else (x * upstream).to(x.dtype)


def gradients(slope: Tensor, upstream: Tensor | None, x: Tensor, weight: Tensor, needs: list[bool]) -> Gradients:
    """`upstream` [B, 1] scales the rows on the narrow side of each product, so `slope` is only read."""
    d_x = matmul(slope, weight) if needs[0] else x.new_empty(0)
    if needs[0] and upstream is not None:
        d_x.mul_(upstream)
    d_weight = matmul(slope.T, scaled(x, upstream)) if needs[1] else x.new_empty(0)
    if not needs[2]:
        return d_x, d_weight, x.new_empty(0, dtype=torch.float32)
    factors = x.new_ones(x.shape[0], 1) if upstream is None else upstream.to(x.dtype).contiguous()
    return d_x, d_weight, torch.mm(factors.T, slope).float()


def fake_gradients(x: Tensor, weight: Tensor, needs: list[bool], weight_dtype: torch.dtype) -> Gradients:
    return (
        x.new_empty(x.shape if needs[0] else 0),
        x.new_empty(weight.shape if needs[1] else 0, dtype=weight_dtype),
        x.new_empty((1, weight.shape[0]) if needs[2] else 0, dtype=torch.float32),
    )


def by_input(
    needed: tuple[bool, ...], of_product: Gradients, upstream: Tensor, nll: Tensor, d_margin: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients in the order of a loss operator's inputs: x, the weight, and the fields of `Rows`."""
    found: list[Tensor | None] = [None] * len(needed)
    for place, gradient in zip((0, 1, 4), of_product, strict=True):
        if needed[place]:
            found[place] = gradient
    for place, slope in ((3, nll), (6, d_margin)):
        if needed[place]:
            found[place] = upstream * slope
    return tuple(found)
