"""The public functions of low-rank heads, whose logits are z @ u @ v + bias. They check the call and pick a route.

z @ u is called `hidden`. A small eager call on a CPU first tries a shortcut straight to C++, which returns None for
whatever it does not take. Other calls on a CPU run "whole", with both products in one C++ call, where that is faster.
The rest compute `hidden` with the library, and pass it to softmax.py or loss.py.
"""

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


def _check_factors(member_axes: tuple[int, ...], width: int, u: Tensor, v: Tensor, bias: Tensor | None) -> None:
    """Check u, v and the bias against z's width. `member_axes` is (E,) for an ensemble, and otherwise empty."""
    check_shape("u", u, *member_axes, width, "R")
    check_shape("v", v, *member_axes, u.shape[-1], "C")
    check_shape("bias", bias, *member_axes, v.shape[-1])
    if v.numel() == 0:
        raise ValueError(f"v needs at least one member, rank and class, got shape {list(v.shape)}")


def _check_heads(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, ensemble: bool) -> None:
    """Check the arguments of a softmax or a prediction."""
    if is_dtensor(z) or is_dtensor(u) or is_dtensor(v) or is_dtensor(bias):
        raise TypeError("of the low-rank functions only the loss takes a DTensor: pass its full_tensor()")
    if ensemble:
        check_shape("z", z, "E", "B", "M")
    else:
        check_shape("z", z, "B", "M")
    _check_factors(z.shape[:-2], z.shape[-1], u, v, bias)


def _product(z: Tensor, u: Tensor) -> Tensor:
    """Return z @ u for one head or for each member. `linear` takes it to oneDNN where that is faster."""
    if z.dim() == 2:
        if suits_onednn(z, u.shape[1]):
            return linear(z, u.T)
        return torch.mm(z, u)
    if suits_onednn(z, u.shape[2]) and suits_onednn(z[0], u.shape[2]):  # the first test spares a small call the view
        return torch.stack([linear(member_z, member_u.T) for member_z, member_u in zip(z, u, strict=True)])
    return torch.bmm(z, u)


def _hidden(z: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Return z @ u for one head or for each member, in the dtype of both products."""
    dtype = product_dtype(z, u, v)
    with without_autocast(z):
        return _product(z.to(dtype), u.to(dtype))


def _second_layer(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return z @ u, v and the bias, each with a member axis."""
    hidden = _hidden(z, u, v)
    if z.dim() == 3:
        return hidden, v, bias
    if bias is not None:
        bias = bias[None]
    return hidden[None], v[None], bias


def _softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, ensemble: bool) -> Tensor:
    """Return the probabilities of one head, or the mean of an ensemble's."""
    result = cpu_whole.small_softmax(z, u, v, bias, ensemble)
    if result is not None:
        return result
    _check_heads(z, u, v, bias, ensemble)
    backend = choose_backend(z, u, v, bias)
    if backend == "reference":
        return reference.softmax(z, u, v, bias)
    dtype = product_dtype(z, u, v)
    if backend == "cpu" and cpu_whole.suits(z, u, v, dtype):
        return cpu_whole.whole_softmax(z, u, v, bias, dtype)
    return softmax.lowrank_softmax(*_second_layer(z, u, v, bias), backend)


def lowrank_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute softmax(z @ u @ v + bias).

    Args:
        z: The features, [B, M].
        u: The first factor, [M, R].
        v: The second factor, [R, C].
        bias: The classes' biases, [C].

    Returns:
        The probabilities, [B, C], in at least float32.

    Raises:
        TypeError: If a tensor is not floating-point, or is a DTensor.
        ValueError: If a shape is wrong, or v is empty.
    """
    return _softmax(z, u, v, bias, ensemble=False)


def lowrank_ensemble_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute the mean of softmax(z @ u @ v + bias) over the E members of an ensemble.

    Args:
        z: Each member's features, [E, B, M].
        u: The first factors, [E, M, R]. Pad a member of a lower rank with zeros.
        v: The second factors, [E, R, C].
        bias: The classes' biases, [E, C].

    Returns:
        The mean probabilities, [B, C], in at least float32.

    Raises:
        TypeError: If a tensor is not floating-point, or is a DTensor.
        ValueError: If a shape is wrong, or v is empty.
    """
    return _softmax(z, u, v, bias, ensemble=True)


def lowrank_predict(
    z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None = None, *, k: int = 1
) -> tuple[Tensor, Tensor]:
    """Find each row's k likeliest classes, under one head or an ensemble's mean probability. There is no gradient.

    Args:
        z: The features, [B, M], or for an ensemble [E, B, M].
        u: The first factor, [M, R] or [E, M, R].
        v: The second factor, [R, C] or [E, R, C].
        bias: The classes' biases, [C] or [E, C].
        k: How many classes to give, from 1 to C.

    Returns:
        The probabilities in falling order, and their classes, each [B, k].

    Raises:
        TypeError: If a tensor is not floating-point, or is a DTensor.
        ValueError: If a shape is wrong, v is empty, or k is out of range.
    """
    small_predict = small_operator("small_predict", z, u, v, bias)
    if small_predict and type(k) is int:
        probability, index = small_predict(z, u, v, bias, k)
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
        if backend == "cpu" and k <= softmax.MAX_FUSED_K and cpu_whole.suits(z, u, v, dtype):
            return cpu_whole.whole_predict(z, u, v, bias, k, dtype)
        return softmax.lowrank_predict(*_second_layer(z, u, v, bias), k, backend)


def _loss(z: Tensor, u: Tensor, v: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of z [B, M], for checked arguments on one device."""
    first_layer = reference.hidden if args.backend == "reference" else _hidden
    if args.target.is_floating_point():
        logits = probabilities.logits(first_layer(z, u, v), v.T, args.bias, args.backend)
        return probabilities.loss(logits, args)
    if args.backend == "reference":
        return reference_loss(first_layer(z, u, v), v.T, args)
    dtype = product_dtype(z, u, v)
    if whole_head.suits(z, u, v, dtype, args):
        return whole_head.whole_loss(z, u, v, dtype, args)

    def loss_of_rows(rows: Tensor, row_args: LossArgs) -> Tensor:
        return lowrank_loss(first_layer(rows, u, v), v, row_args)

    return on_labelled_rows(loss_of_rows, z, u.numel() + v.numel(), args)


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
    """Compute the cross-entropy of the logits z @ u @ v + bias.

    Args:
        z: The features, [..., M].
        u: The first factor, [M, R].
        v: The second factor, [R, C]. It may be a DTensor that is sharded by class.
        target: One integer label for each row, [...], or K of them, [..., K], where −100 means no label. A
            floating-point target holds class probabilities, [..., C].
        score: What each integer label counts for, shaped like `target`. It defaults to 1.
        bias: The classes' biases, [C].
        label_smoothing: The fraction of each label's score that is spread over all classes, from 0 to 1.
        reduction: "mean" over the rows that have a label, "sum", or "none".

    Returns:
        The loss: 0-d, or [...] with `reduction="none"`.

    Raises:
        TypeError: If a tensor has the wrong kind of dtype, or the target looks like one-hot integers.
        ValueError: If a shape is wrong, v is empty, or an option is out of range.
    """
    loss = shortcut.loss(
        z, u, v, bias,
        target, score,
        None, False,  # no class weights, and not binary
        reduction, label_smoothing, NO_LABEL,
    )  # fmt: skip
    if loss is not None:
        return loss

    leading = z.shape[:-1]
    check_shape("z", z, *leading, "M")
    _check_factors((), z.shape[-1], u, v, bias)
    check_loss_options(reduction, label_smoothing)
    classes = v.shape[1]
    if target.is_floating_point():
        probabilities.check(target, score, z, classes, v, bias)
    else:
        target, score = flat_labels(leading, classes, full_tensor(target), full_tensor(score))
    args = LossArgs(
        target,
        score,
        reduction=reduction,
        backend=choose_backend(z, u, v, bias, target, score),
        bias=contiguous_or_none(bias),
        smoothing=as_number("label_smoothing", label_smoothing),
    )
    rows = full_tensor(z)
    if z.dim() != 2:
        rows = rows.reshape(math.prod(leading), z.shape[-1])
    if is_dtensor(z) or is_dtensor(v) or is_dtensor(bias):
        from ..cross_entropy.sharded import sharded_loss  # which imports torch.distributed.tensor

        hidden = _hidden(rows, full_parameter_for_head(u, z, v, bias), v)
        return sharded_loss(z, hidden, v.T, args)
    return with_leading_axes(_loss(rows, full_parameter(u), v, args), z, reduction)
