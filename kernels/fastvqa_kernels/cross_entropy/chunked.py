"""The loss of a product in chunks of rows, none of which is kept.

A summed loss takes its gradients in the forward pass, and a per-row loss recomputes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.backends import implementation
from .._core.labels import weighted
from .._core.memory import empty
from .._core.products import add_product, matmul
from .._core.registration import Gradients, Saved, differentiate, operator
from .gradients import by_input, fake_gradients, gradients, scaled
from .rows import LossArgs

CHUNK_BYTES = 256_000_000
VALUE, EARLY, RECOMPUTE = range(3)


def chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Even slices of the rows, each within CHUNK_BYTES."""
    count = -(-rows // max(CHUNK_BYTES // row_bytes, 1))
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))


def _in_chunks(
    x: Tensor,
    weight: Tensor,
    rows: LossArgs,
    grad_output: Tensor | None,
    gradient: bool,
    needs: list[bool],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    nll, d_margin = torch.empty_like(rows.score), torch.zeros_like(rows.score)
    d_x = x.new_empty(x.shape if needs[0] else 0)
    d_weight = empty(x, weight.shape if needs[1] else 0, torch.float32).zero_()
    d_bias = x.new_zeros((1, weight.shape[0]) if needs[2] else 0, dtype=torch.float32)
    row_losses = implementation("cross_entropy", backend).row_losses
    for part in chunks(x.shape[0], weight.shape[0] * x.element_size()):
        grad_logits = matmul(x[part], weight.T)
        row_losses(grad_logits, rows.part(part), part.start, gradient, nll[part], d_margin[part])
        factors = None if grad_output is None else grad_output[part]
        of_part = gradients(grad_logits, factors, x[part], weight, [needs[0], False, needs[2]])
        if needs[0]:
            d_x[part] = of_part[0]
        if needs[1]:
            add_product(d_weight, grad_logits.T, scaled(x[part], factors))
        d_bias += of_part[2]
        del grad_logits, of_part  # before the next chunk is made
    return nll, d_margin, d_x, d_weight, d_bias


def _fake_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    plan, needs, _ = rest[-3:]
    loss = score.new_empty(() if plan == EARLY else x.shape[0])
    early = fake_gradients(x, weight, [plan == EARLY and need for need in needs], torch.float32)
    return loss, torch.empty_like(score), torch.empty_like(score), *early


@operator(_fake_loss)
def chunked_head_loss(
    x: Tensor, weight: Tensor, target: Tensor, score: Tensor, table: Tensor | None, group: Tensor | None,
    target_margin: Tensor | None, blend: Tensor | None, seed: Tensor | None, kind: int, scale: float,
    noise_std: float, smoothing: float, plan: int, early: list[bool], backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    rows = LossArgs(target, score, table, group, target_margin, blend, seed, kind, scale, noise_std, smoothing)
    now = [plan == EARLY and need for need in early]
    nll, d_margin, d_x, d_weight, d_bias = _in_chunks(x, weight, rows, None, plan != VALUE, now, backend)
    loss = weighted(nll, score)
    return loss.sum() if plan == EARLY else loss, nll, d_margin, d_x, d_weight, d_bias


@operator(lambda grad_output, x, weight, *rest: fake_gradients(x, weight, rest[-2], torch.float32))
def _head_recompute(
    grad_output: Tensor, x: Tensor, weight: Tensor, target: Tensor, score: Tensor, table: Tensor | None,
    group: Tensor | None, target_margin: Tensor | None, blend: Tensor | None, seed: Tensor | None, kind: int,
    scale: float, noise_std: float, smoothing: float, needs: list[bool], backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    rows = LossArgs(target, score, table, group, target_margin, blend, seed, kind, scale, noise_std, smoothing)
    return _in_chunks(x, weight, rows, grad_output, True, needs, backend)[2:]


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    x = saved.x
    if saved.plan == RECOMPUTE:
        grad_output, rows = grad_output[:, None], [getattr(saved, name) for name in LossArgs._fields]
        d_x, d_weight, d_bias = _head_recompute(grad_output, x, saved.weight, *rows, saved.early, saved.backend)
    else:
        d_x, d_weight, d_bias = (part.float() * grad_output for part in (saved.d_x, saved.d_weight, saved.d_bias))
    return by_input((d_x.to(x.dtype), d_weight.to(x.dtype), d_bias), grad_output, saved)


differentiate(chunked_head_loss, _backward, outputs=("_", "nll", "d_margin", "d_x", "d_weight", "d_bias"))
