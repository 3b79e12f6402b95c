"""A library product, a row kernel that overwrites it with its gradient, and two more products.

The one [B, C] buffer is kept for the backward pass when it fits in CHUNK_BYTES. Otherwise rows go
in chunks: a summed loss takes its gradients in the forward pass, and a per-row loss recomputes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..arguments import expect, wants_gradient
from ..backends import choose, implementation
from ..labels import as_labels, check_options, reduced, weighted
from ..memory import empty
from ..products import add_product, matmul, product_dtype
from ..registration import differentiate, keep_for_backward, operator
from . import reference
from .rows import Rows

CHUNK_BYTES = 256_000_000
VALUE, KEEP, EARLY, RECOMPUTE = range(4)
Gradients = tuple[Tensor, Tensor, Tensor]  # of x, the weight and the bias; empty where not needed


def chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Even slices of the rows, each within CHUNK_BYTES."""
    count = -(-rows // max(CHUNK_BYTES // row_bytes, 1))
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))


def _scaled(x: Tensor, upstream: Tensor | None) -> Tensor:
    return x if upstream is None else (x * upstream[:, None]).to(x.dtype)


def _gradients(slope: Tensor, upstream: Tensor | None, x: Tensor, weight: Tensor, needs: list[bool]) -> Gradients:
    """Rows are scaled on the narrow side of each product, so `slope` is only read."""
    d_x, d_weight, d_bias = x.new_empty(0), x.new_empty(0), x.new_empty(0, dtype=torch.float32)
    if needs[0]:
        d_x = matmul(slope, weight)
        if upstream is not None:
            d_x.mul_(upstream[:, None])
    if needs[1]:
        d_weight = matmul(slope.T, _scaled(x, upstream))
    if needs[2]:
        factors = x.new_ones(x.shape[0]) if upstream is None else upstream.to(x.dtype).contiguous()
        d_bias = torch.mm(factors[None], slope).float()
    return d_x, d_weight, d_bias


def _in_chunks(
    x: Tensor, weight: Tensor, rows: Rows, upstream: Tensor | None, gradient: bool, needs: list[bool], backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    nll, d_margin = torch.empty_like(rows.score), torch.zeros_like(rows.score)
    d_x = x.new_empty(x.shape if needs[0] else 0)
    d_weight = empty(x, weight.shape if needs[1] else 0, torch.float32).zero_()
    d_bias = x.new_zeros((1, weight.shape[0]) if needs[2] else 0, dtype=torch.float32)
    row_losses = implementation("head", backend).row_losses
    for part in chunks(x.shape[0], weight.shape[0] * x.element_size()):
        slope = matmul(x[part], weight.T)
        row_losses(slope, rows.part(part), part.start, gradient, nll[part], d_margin[part])
        factors = None if upstream is None else upstream[part]
        of_part = _gradients(slope, factors, x[part], weight, [needs[0], False, needs[2]])
        if needs[0]:
            d_x[part] = of_part[0]
        if needs[1]:
            add_product(d_weight, slope.T, _scaled(x[part], factors))
        d_bias += of_part[2]
        del slope, of_part  # before the next chunk is made
    return nll, d_margin, d_x, d_weight, d_bias


def _fake_gradients(x: Tensor, weight: Tensor, needs: list[bool], weight_dtype: torch.dtype) -> Gradients:
    return (
        x.new_empty(x.shape if needs[0] else 0),
        x.new_empty(weight.shape if needs[1] else 0, dtype=weight_dtype),
        x.new_empty((1, weight.shape[0]) if needs[2] else 0, dtype=torch.float32),
    )


def _fake_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    plan, needs, _ = rest[-3:]
    loss = score.new_empty(() if plan == EARLY else x.shape[0])
    slope = x.new_empty((x.shape[0], weight.shape[0]) if plan == KEEP else 0)
    early = _fake_gradients(x, weight, [plan == EARLY and need for need in needs], torch.float32)
    return loss, torch.empty_like(score), torch.empty_like(score), slope, *early


@operator(_fake_loss)
def _head_loss(
    x: Tensor, weight: Tensor, target: Tensor, score: Tensor, table: Tensor | None, group: Tensor | None,
    target_margin: Tensor | None, blend: Tensor | None, seed: Tensor | None, kind: int, scale: float,
    noise_std: float, smoothing: float, plan: int, needs: list[bool], backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    rows = Rows(target, score, table, group, target_margin, blend, seed, kind, scale, noise_std, smoothing)
    if plan == KEEP:
        nll, d_margin, slope = torch.empty_like(score), torch.zeros_like(score), matmul(x, weight.T)
        implementation("head", backend).row_losses(slope, rows, 0, True, nll, d_margin)
        return weighted(nll, score), nll, d_margin, slope, x.new_empty(0), score.new_empty(0), score.new_empty(0)
    now = [plan == EARLY and need for need in needs]
    nll, d_margin, d_x, d_weight, d_bias = _in_chunks(x, weight, rows, None, plan != VALUE, now, backend)
    loss = weighted(nll, score)
    return loss.sum() if plan == EARLY else loss, nll, d_margin, x.new_empty(0), d_x, d_weight, d_bias


@operator(lambda slope, upstream, x, weight, needs: _fake_gradients(x, weight, needs, x.dtype))
def _head_gradients(
    slope: Tensor, upstream: Tensor, x: Tensor, weight: Tensor, needs: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    return _gradients(slope, upstream, x, weight, needs)


@operator(lambda upstream, x, weight, *rest: _fake_gradients(x, weight, rest[-2], torch.float32))
def _head_recompute(
    upstream: Tensor, x: Tensor, weight: Tensor, target: Tensor, score: Tensor, table: Tensor | None,
    group: Tensor | None, target_margin: Tensor | None, blend: Tensor | None, seed: Tensor | None, kind: int,
    scale: float, noise_std: float, smoothing: float, needs: list[bool], backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    rows = Rows(target, score, table, group, target_margin, blend, seed, kind, scale, noise_std, smoothing)
    return _in_chunks(x, weight, rows, upstream, True, needs, backend)[2:]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:], *inputs[:9])
    ctx.numbers, (ctx.plan, ctx.needs, ctx.backend) = inputs[9:13], inputs[13:]
    keep_for_backward(ctx, *output[1:])


def _backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    nll, d_margin, slope, d_x, d_weight, d_bias, x, weight, *rows = ctx.saved_tensors
    if ctx.plan == KEEP:
        d_x, d_weight, d_bias = _head_gradients(slope, upstream, x, weight, ctx.needs)
    elif ctx.plan == RECOMPUTE:
        d_x, d_weight, d_bias = _head_recompute(upstream, x, weight, *rows, *ctx.numbers, ctx.needs, ctx.backend)
    else:
        d_x, d_weight, d_bias = (d_x.float() * upstream).to(x.dtype), d_weight * upstream, d_bias * upstream
    per_row = upstream if ctx.plan == EARLY else upstream[:, None]
    gradients = {0: d_x, 1: d_weight.to(x.dtype), 4: d_bias}
    for place, slope_of_row in ((3, nll), (6, d_margin)):
        if ctx.needs_input_grad[place]:
            gradients[place] = per_row * slope_of_row
    return tuple(gradients.get(place) if need else None for place, need in enumerate(ctx.needs_input_grad))


differentiate(_head_loss, _save, _backward)


def head_loss(x: Tensor, weight: Tensor, rows: Rows, reduction: str, backend: str) -> Tensor:
    """The loss of x @ weight.T. The arguments are checked, and x and weight have the product's dtype."""
    if not wants_gradient(x, weight, rows.table, rows.score, rows.target_margin):
        plan = VALUE
    elif x.shape[0] * weight.shape[0] * x.element_size() <= CHUNK_BYTES:
        plan = KEEP
    else:
        plan = RECOMPUTE if reduction == "none" else EARLY
    needs = [wants_gradient(x), wants_gradient(weight), wants_gradient(rows.table)]
    return reduced(_head_loss(x, weight, *rows, plan, needs, backend)[0], rows.target, reduction)


def check_head(x: Tensor, weight: Tensor) -> None:
    expect("x", x, "B", "M")
    expect("weight", weight, "C", x.shape[1])
    if weight.shape[0] == 0:
        raise ValueError("weight must have at least one class")


def linear_cross_entropy(
    x: Tensor,  # [B, M]
    weight: Tensor,  # [C, M]
    target: Tensor,  # [B] or [B, K]
    score: Tensor | None = None,
    *,
    bias: Tensor | None = None,  # [C]
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of x @ weight.T + bias against sparse soft labels."""
    check_head(x, weight)
    expect("bias", bias, weight.shape[0])
    check_options(reduction, label_smoothing)
    target, score = as_labels(target, score, x.shape[0])
    backend = choose(x, weight, bias, target)
    if backend == "reference":
        loss = reference.linear_cross_entropy(x, weight, bias, target, score, label_smoothing)
        return reduced(loss, target, reduction)
    dtype = product_dtype(x, weight)
    table = None if bias is None else bias.float().contiguous()[None]
    rows = Rows(target, score.float(), table, smoothing=float(label_smoothing))
    return head_loss(x.to(dtype), weight.to(dtype), rows, reduction, backend)
