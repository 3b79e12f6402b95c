"""The low-rank functions: p = softmax(z @ u @ v + bias). They check their arguments and pick a route."""

import math

import torch
from torch import Tensor

from .._core.arguments import as_number, check_shape, contiguous_or_none
from .._core.backends import choose_backend
from .._core.dtensors import full_parameter, full_parameter_for_head, full_tensor, is_dtensor
from .._core.labels import NO_LABEL, check_loss_options, flat_labels
from .._core.products import linear, product_dtype, suits_onednn, without_autocast
from .._core.shortcut import small_operator
from ..cross_entropy import cpu_whole as whole_head
from ..cross_entropy import probabilities, shortcut
from ..cross_entropy.ignored_rows import on_labelled_rows
from ..cross_entropy.op import with_leading_axes
from ..cross_entropy.reference import head_loss as reference_loss
from ..cross_entropy.rows import LossArgs
from . import cpu_whole, reference, softmax
from .loss import lowrank_loss


def _check_factors(members: tuple[int, ...], width: int, u: Tensor, v: Tensor, bias: Tensor | None) -> None:
    check_shape("u", u, *members, width, "R")
    check_shape("v", v, *members, u.shape[-1], "C")
    check_shape("bias", bias, *members, v.shape[-1])
    if v.numel() == 0:
        raise ValueError(f"v needs at least one member, rank and class, got shape {list(v.shape)}")


def _check_heads(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, ensemble: bool) -> None:
    if is_dtensor(z) or is_dtensor(u) or is_dtensor(v) or is_dtensor(bias):
        raise TypeError("of the low-rank functions only the loss takes a DTensor: pass its full_tensor()")
    check_shape("z", z, *(("E", "B", "M") if ensemble else ("B", "M")))
    _check_factors(z.shape[:-2], z.shape[-1], u, v, bias)


def _product(z: Tensor, u: Tensor) -> Tensor:
    if z.dim() == 2:
        return linear(z, u.T) if suits_onednn(z, u.shape[1]) else torch.mm(z, u)
    if suits_onednn(z, u.shape[2]) and suits_onednn(z[0], u.shape[2]):  # the first spares a small call the view
        return torch.stack([linear(a, b.T) for a, b in zip(z, u, strict=True)])
    return torch.bmm(z, u)


def _hidden(z: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """z @ u for one head or for each member, in the dtype of both products."""
    dtype = product_dtype(z, u, v)
    with without_autocast(z):
        return _product(z.to(dtype), u.to(dtype))


def _second_layer(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return z @ u, v and the bias, each with a member axis."""
    if z.dim() == 3:
        return _hidden(z, u, v), v, bias
    return _hidden(z, u, v)[None], v[None], None if bias is None else bias[None]


def _softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, ensemble: bool) -> Tensor:
    mean = cpu_whole.small_softmax(z, u, v, bias, ensemble)
    if mean is not None:
        return mean
    _check_heads(z, u, v, bias, ensemble)
    backend = choose_backend(z, u, v, bias)
    if backend == "reference":
        return reference.softmax(z, u, v, bias)
    dtype = product_dtype(z, u, v)
    if backend == "cpu" and cpu_whole.suits(z, u, v, dtype):
        return cpu_whole.whole_softmax(z, u, v, bias, dtype)
    return softmax.lowrank_softmax(*_second_layer(z, u, v, bias), backend)


def lowrank_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """softmax(z @ u @ v + bias) for z [B, M], u [M, R], v [R, C] and bias [C]."""
    return _softmax(z, u, v, bias, False)


def lowrank_ensemble_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """The members' mean probability, [B, C]. Each argument has a leading member axis; pad lower ranks with zeros."""
    return _softmax(z, u, v, bias, True)


def lowrank_predict(
    z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None, *, k: int = 1
) -> tuple[Tensor, Tensor]:
    """The k likeliest classes of one head or an ensemble, as (probability, class), each [B, k]. No gradient."""
    small = small_operator("small_predict", z, u, v, bias)
    if small and type(k) is int:
        probability, index = small(z, u, v, bias, k)
        if probability is not None:
            return probability, index
    with torch.no_grad():
        _check_heads(z, u, v, bias, ensemble=z.dim() == 3)
        if not 1 <= k <= v.shape[-1]:
            raise ValueError(f"k must be from 1 to {v.shape[-1]}, got {k}")
        backend = choose_backend(z, u, v, bias)
        if backend == "reference":
            probability, index = reference.softmax(z, u, v, bias).topk(k)
            return probability, index
        dtype = product_dtype(z, u, v)
        if backend == "cpu" and k <= softmax.MOST_K_INSIDE and cpu_whole.suits(z, u, v, dtype):
            return cpu_whole.whole_predict(z, u, v, bias, k, dtype)
        return softmax.lowrank_predict(*_second_layer(z, u, v, bias), k, backend)


def lowrank_cross_entropy(
    z: Tensor,  # [..., M]
    u: Tensor,  # [M, R]
    v: Tensor,  # [R, C]
    target: Tensor,  # [...], [..., K] for soft labels, or probabilities [..., C]
    score: Tensor | None = None,  # shaped like target
    *,
    bias: Tensor | None = None,  # [C]
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of z @ u @ v + bias, against one label, sparse soft labels or probabilities for each row."""
    loss = shortcut.loss(z, u, v, bias, target, score, None, False, reduction, label_smoothing, NO_LABEL)
    if loss is not None:
        return loss
    leading = z.shape[:-1]
    check_shape("z", z, *leading, "M")
    _check_factors((), z.shape[-1], u, v, bias)
    check_loss_options(reduction, label_smoothing)
    if target.is_floating_point():
        probabilities.check(target, score, z, v.shape[1], v, bias)
    else:
        target, score = flat_labels(leading, v.shape[1], full_tensor(target), full_tensor(score))
    args = LossArgs(
        target,
        score,
        reduction=reduction,
        backend=choose_backend(z, u, v, bias, target, score),
        bias=contiguous_or_none(bias),
        smoothing=as_number("label_smoothing", label_smoothing),
    )
    rows = full_tensor(z) if z.dim() == 2 else full_tensor(z).reshape(math.prod(leading), z.shape[-1])
    if is_dtensor(z) or is_dtensor(v) or is_dtensor(bias):
        from ..cross_entropy.sharded import sharded_loss  # which imports torch.distributed.tensor

        return sharded_loss(z, _hidden(rows, full_parameter_for_head(u, z, v, bias), v), v.T, args)
    return with_leading_axes(_loss(rows, full_parameter(u), v, args), z, reduction)


def _loss(z: Tensor, u: Tensor, v: Tensor, args: LossArgs) -> Tensor:
    """Pick the route for checked arguments on one device."""
    first_layer = reference.hidden if args.backend == "reference" else _hidden
    if args.target.is_floating_point():
        return probabilities.loss(probabilities.logits(first_layer(z, u, v), v.T, args.bias, args.backend), args)
    if args.backend == "reference":
        return reference_loss(first_layer(z, u, v), v.T, args)
    dtype = product_dtype(z, u, v)
    if whole_head.suits(z, u, v, dtype, args):
        return whole_head.whole_loss(z, u, v, dtype, args)
    return on_labelled_rows(lambda z, args: lowrank_loss(first_layer(z, u, v), v, args), z, u.numel() + v.numel(), args)
