"""The low-rank operators: p = softmax(z @ u @ v + bias).

z @ u is a library product. The second product runs inside the kernel where the back end says that
pays, and otherwise in the library, on chunks of rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import check_shape, dense
from .._core.backends import choose, implementation
from .._core.labels import as_labels, check_options, reduced, weighted
from .._core.memory import empty
from .._core.products import ONEDNN_FROM, each_matmul, linear, matmul, product_dtype, without_autocast
from .._core.registration import Gradients, Saved, differentiate, operator
from ..cross_entropy.chunked import chunks
from ..cross_entropy.head import head_loss
from ..cross_entropy.reference import cross_entropy
from ..cross_entropy.rows import LossArgs
from . import reference

MOST_K_INSIDE = 16
FEWEST_LOSS_ROWS = 1024  # on a CPU; the logits of fewer stay in the cache, and are cheaper kept than recomputed


def _inside(hidden: Tensor, v: Tensor, backend: str) -> bool:
    rows = hidden.shape[1]
    return rows > 0 and implementation("lowrank", backend).runs_inside(rows, v.shape[1], v.shape[2], v.dtype)


def _row_chunks(hidden: Tensor, v: Tensor, buffers: int) -> Iterator[slice]:
    return chunks(hidden.shape[1], 4 * buffers * v.shape[2])


def _mean_by_library(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor, backend: str) -> Tensor:
    softmax_sum, members, logits = implementation("lowrank", backend).softmax_sum, v.shape[0], each_matmul(hidden, v)
    for e in range(members):
        softmax_sum(next(logits), None if bias is None else bias[e], out, 1 / members, e > 0)
    return out


def _new_mean(hidden: Tensor, v: Tensor, *_: Any) -> Tensor:
    return empty(hidden, (hidden.shape[1], v.shape[2]), torch.float32)


@operator(_new_mean)
def _lowrank_softmax(hidden: Tensor, v: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    out = _new_mean(hidden, v)
    if _inside(hidden, v, backend):
        implementation("lowrank", backend).softmax(hidden.contiguous(), v.contiguous(), bias, out)
    else:
        for part in _row_chunks(hidden, v, 1):
            _mean_by_library(hidden[:, part], v, bias, out[part], backend)
    return out


def _new_gradients(grad_output: Tensor, hidden: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), grad_output.new_zeros(v.shape), grad_output.new_zeros(len(v), v.shape[2])


@operator(_new_gradients)
def _lowrank_softmax_backward(
    grad_output: Tensor, hidden: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    d_hidden, d_v, d_bias = _new_gradients(grad_output, hidden, v)
    for part in _row_chunks(hidden, v, 3):
        for e in range(len(v)):
            h, logits = hidden[e, part], matmul(hidden[e, part], v[e]).float()
            p = (logits if bias is None else logits.add_(bias[e])).softmax(1)
            slope = torch.mul(p, grad_output[part], out=logits)
            slope.addcmul_(p, slope.sum(1, keepdim=True), value=-1).div_(len(v))
            d_bias[e] += slope.sum(0)
            slope = slope.to(v.dtype)
            d_hidden[e, part] = matmul(slope, v[e].T)
            d_v[e] += matmul(h.T, slope)
    return d_hidden, d_v, d_bias


def _softmax_backward(saved: Saved, grad_output: Tensor) -> Gradients:
    d_hidden, d_v, d_bias = _lowrank_softmax_backward(grad_output, saved.hidden, saved.v, saved.bias)
    return {"hidden": d_hidden, "v": d_v.to(saved.v.dtype), "bias": d_bias}


def _reference_logits(hidden: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    product = hidden.float() @ v.float()
    return product if bias is None else product + bias[:, None]


differentiate(
    _lowrank_softmax,
    _softmax_backward,
    lambda hidden, v, bias, _: _reference_logits(hidden, v, bias).softmax(2).mean(0),
)


def _new_top(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = hidden.shape[1], k
    return hidden.new_empty(shape, dtype=torch.float32), hidden.new_empty(shape, dtype=torch.int64)


@operator(_new_top)
def _lowrank_predict(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int, backend: str) -> tuple[Tensor, Tensor]:
    if k <= MOST_K_INSIDE and _inside(hidden, v, backend):
        return implementation("lowrank", backend).top(hidden.contiguous(), v.contiguous(), bias, k)
    probability, index = _new_top(hidden, v, bias, k)
    for part in _row_chunks(hidden, v, 8):
        mean = _mean_by_library(hidden[:, part], v, bias, _new_mean(hidden[:, part], v), backend)
        probability[part], index[part] = mean.topk(k)
    return probability, index


def _fake_loss(hidden: Tensor, v: Tensor, bias: Any, target: Tensor, score: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return score.new_empty(score.shape[0]), torch.empty_like(score), score.new_empty(score.shape[0], 2)


@operator(_fake_loss)
def _lowrank_loss(
    hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor, score: Tensor, smoothing: float, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = hidden.contiguous(), v.contiguous(), bias, target, score, smoothing
    nll, statistics = implementation("lowrank", backend).loss(*inputs)
    return weighted(nll, score), nll, statistics


@operator(_new_gradients)
def _lowrank_loss_backward(
    grad_output: Tensor, hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor, score: Tensor,
    statistics: Tensor, smoothing: float, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = grad_output.contiguous(), statistics, hidden.contiguous(), v.contiguous(), bias, target, score, smoothing
    parts = implementation("lowrank", backend).loss_backward(*inputs)
    d_hidden, d_v, d_bias = (part[None].clone(memory_format=torch.contiguous_format) for part in parts)
    return d_hidden.to(hidden.dtype), d_v, d_bias


def _loss_backward(saved: Saved, grad_output: Tensor) -> Gradients:
    inputs = saved.hidden, saved.v, saved.bias, saved.target, saved.score
    d_hidden, d_v, d_bias = _lowrank_loss_backward(
        grad_output, *inputs, saved.statistics, saved.smoothing, saved.backend
    )
    d_score = grad_output[:, None] * saved.nll if "score" in saved.needs else None
    return {"hidden": d_hidden, "v": d_v.to(saved.v.dtype), "bias": d_bias, "score": d_score}


def _reference_loss(
    hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor, score: Tensor, smoothing: float, backend: str
) -> Tensor:
    return cross_entropy(_reference_logits(hidden, v, bias)[0], target, score, smoothing)


differentiate(_lowrank_loss, _loss_backward, _reference_loss, outputs=("_", "nll", "statistics"))

Heads = tuple[Tensor, Tensor, Tensor, Tensor | None]  # z, u, v and bias, each with a member axis


def _check(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, ensemble: bool) -> None:
    check_shape("z", z, *(("E", "B", "M") if ensemble else ("B", "M")))
    members = z.shape[:-2]
    check_shape("u", u, *members, z.shape[-1], "R")
    check_shape("v", v, *members, u.shape[-1], "C")
    check_shape("bias", bias, *members, v.shape[-1])
    if v.numel() == 0:
        raise ValueError(f"v needs at least one member, rank and class, got shape {list(v.shape)}")


def _heads(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, ensemble: bool) -> Heads:
    _check(z, u, v, bias, ensemble)
    return (z, u, v, bias) if ensemble else (z[None], u[None], v[None], None if bias is None else bias[None])


def _first_product(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    dtype = product_dtype(z, u, v)
    z, u = z.to(dtype), u.to(dtype)
    with without_autocast(z):
        by_member = z.is_cpu and z.shape[1] * u.shape[1] * u.shape[2] >= ONEDNN_FROM
        hidden = torch.stack([linear(a, b.T) for a, b in zip(z, u, strict=True)]) if by_member else torch.bmm(z, u)
    return hidden, v.to(dtype), None if bias is None else bias.float().contiguous()


def _softmax(heads: Heads) -> Tensor:
    backend = choose(*heads)
    if backend == "reference":
        return reference.ensemble_softmax(*heads)
    return _lowrank_softmax(*_first_product(*heads), backend)


def lowrank_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """softmax(z @ u @ v + bias) for z [B, M], u [M, R], v [R, C] and bias [C]."""
    return _softmax(_heads(z, u, v, bias, ensemble=False))


def lowrank_ensemble_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """The members' mean probability, [B, C]. Each argument has a leading member axis; pad lower ranks with zeros."""
    return _softmax(_heads(z, u, v, bias, ensemble=True))


def lowrank_predict(
    z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None, *, k: int = 1
) -> tuple[Tensor, Tensor]:
    """The k likeliest classes of one head or an ensemble, as (probability, class), each [B, k]. No gradient."""
    with torch.no_grad():
        heads = _heads(z, u, v, bias, ensemble=z.dim() == 3)
        if not 1 <= k <= v.shape[-1]:
            raise ValueError(f"k must be from 1 to {v.shape[-1]}, got {k}")
        backend = choose(*heads)
        if backend == "reference":
            probability, index = reference.ensemble_softmax(*heads).topk(k)
            return probability, index
        return _lowrank_predict(*_first_product(*heads), k, backend)


def lowrank_cross_entropy(
    z: Tensor,
    u: Tensor,
    v: Tensor,
    target: Tensor,
    score: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of z @ u @ v + bias against sparse soft labels."""
    _check(z, u, v, bias, ensemble=False)
    check_options(reduction, label_smoothing)
    target, score = as_labels(target, score, z.shape[0])
    backend = choose(z, u, v, bias, target)
    if backend == "reference":
        loss = cross_entropy(reference.logits(z, u, v, bias), target, score, label_smoothing)
        return reduced(loss, target, reduction)
    # Inside the kernel the backward pass recomputes the logits: a fourth product, which pays only at low rank.
    if (
        z.shape[0] > 0
        and v.shape[0] <= 64
        and (backend == "triton" or (z.shape[0] >= FEWEST_LOSS_ROWS and v.shape[1] <= 16384))
    ):
        inputs = _first_product(*_heads(z, u, v, bias, ensemble=False))
        loss = _lowrank_loss(*inputs, target, score.float(), float(label_smoothing), backend)[0]
        return reduced(loss, target, reduction)
    dtype = product_dtype(z, u, v)
    with without_autocast(z):
        hidden = linear(z.to(dtype), u.to(dtype).T)
    args = LossArgs(target, score, reduction, backend, bias=dense(bias), smoothing=float(label_smoothing))
    return head_loss(hidden, v.to(dtype).T, args)
