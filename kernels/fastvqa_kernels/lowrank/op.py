"""The low-rank functions: p = softmax(z @ u @ v + bias). They check their arguments and multiply z by u."""

import math

import torch
from torch import Tensor

from .._core.arguments import as_number, check_shape, dense, wants_gradient
from .._core.backends import choose
from .._core.dtensors import beside_shards, is_dtensor, whole, whole_parameter
from .._core.labels import check_options, flat_labels
from .._core.products import linear, product_dtype, suits_onednn, without_autocast
from ..cross_entropy.op import with_leading_axes
from ..cross_entropy.reference import head_loss as reference_loss
from . import reference, softmax
from .loss import LowRankArgs, lowrank_loss

Heads = tuple[Tensor, Tensor, Tensor, Tensor | None]  # z, u, v and bias, each with a member axis


def _check_factors(members: tuple[int, ...], width: int, u: Tensor, v: Tensor, bias: Tensor | None) -> None:
    check_shape("u", u, *members, width, "R")
    check_shape("v", v, *members, u.shape[-1], "C")
    check_shape("bias", bias, *members, v.shape[-1])
    if v.numel() == 0:
        raise ValueError(f"v needs at least one member, rank and class, got shape {list(v.shape)}")


def _heads(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, ensemble: bool) -> Heads:
    if is_dtensor(z) or is_dtensor(u) or is_dtensor(v) or is_dtensor(bias):
        raise TypeError("of the low-rank functions only the loss takes a DTensor: pass its full_tensor()")
    check_shape("z", z, *(("E", "B", "M") if ensemble else ("B", "M")))
    _check_factors(z.shape[:-2], z.shape[-1], u, v, bias)
    return (z, u, v, bias) if ensemble else (z[None], u[None], v[None], None if bias is None else bias[None])


def _product(z: Tensor, u: Tensor) -> Tensor:
    if z.dim() == 2:
        return linear(z, u.T) if suits_onednn(z, u.shape[1]) else torch.mm(z, u)
    if suits_onednn(z, u.shape[2]) and suits_onednn(z[0], u.shape[2]):  # the first spares a small call the view
        return torch.stack([linear(a, b.T) for a, b in zip(z, u, strict=True)])
    return torch.bmm(z, u)


def _hidden(z: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """z @ u for one head or for each member, in the dtype of both products."""
    if z.is_cpu and z.dtype == u.dtype == v.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        return _product(z, u)  # the usual call, which at a small batch feels every line of Python
    dtype = product_dtype(z, u, v)
    with without_autocast(z):
        return _product(z.to(dtype), u.to(dtype))


def _softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    backend = choose(z, u, v, bias)
    if backend == "reference":
        return reference.mean_softmax(reference.hidden(z, u, v), v, bias)
    with torch.set_grad_enabled(wants_gradient(z, u, v, bias)):  # without it, the operator takes its short path
        return softmax.lowrank_softmax(_hidden(z, u, v), v, bias, backend)


def lowrank_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """softmax(z @ u @ v + bias) for z [B, M], u [M, R], v [R, C] and bias [C]."""
    return _softmax(*_heads(z, u, v, bias, ensemble=False))


def lowrank_ensemble_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """The members' mean probability, [B, C]. Each argument has a leading member axis; pad lower ranks with zeros."""
    return _softmax(*_heads(z, u, v, bias, ensemble=True))


def lowrank_predict(
    z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None, *, k: int = 1
) -> tuple[Tensor, Tensor]:
    """The k likeliest classes of one head or an ensemble, as (probability, class), each [B, k]. No gradient."""
    with torch.no_grad():
        z, u, v, bias = _heads(z, u, v, bias, ensemble=z.dim() == 3)
        if not 1 <= k <= v.shape[-1]:
            raise ValueError(f"k must be from 1 to {v.shape[-1]}, got {k}")
        backend = choose(z, u, v, bias)
        if backend == "reference":
            probability, index = reference.mean_softmax(reference.hidden(z, u, v), v, bias).topk(k)
            return probability, index
        return softmax.lowrank_predict(_hidden(z, u, v), v, bias, k, backend)


def lowrank_cross_entropy(
    z: Tensor,  # [..., M]
    u: Tensor,  # [M, R]
    v: Tensor,  # [R, C]
    target: Tensor,  # [...], or [..., K] for soft labels
    score: Tensor | None = None,  # shaped like target
    *,
    bias: Tensor | None = None,  # [C]
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of z @ u @ v + bias, against one label or sparse soft labels for each row."""
    leading = z.shape[:-1]
    check_shape("z", z, *leading, "M")
    _check_factors((), z.shape[-1], u, v, bias)
    check_options(reduction, label_smoothing)
    args = LowRankArgs(
        *flat_labels(leading, whole(target), whole(score)),
        reduction=reduction,
        backend=choose(z, u, v, bias, target, score),
        bias=dense(bias),
        smoothing=as_number("label_smoothing", label_smoothing),
    )
    rows = whole(z) if z.dim() == 2 else whole(z).reshape(math.prod(leading), z.shape[-1])
    if is_dtensor(z) or is_dtensor(v) or is_dtensor(bias):
        from ..cross_entropy.sharded import sharded_loss  # which imports torch.distributed.tensor

        return sharded_loss(z, _hidden(rows, beside_shards(u, z, v, bias), v), v.T, args.for_head())
    u = whole_parameter(u)
    if args.backend == "reference":
        loss = reference_loss(reference.hidden(rows, u, v), v.T, args.for_head())
    else:
        loss = lowrank_loss(_hidden(rows, u, v), v, args)
    return with_leading_axes(loss, z, reduction)
