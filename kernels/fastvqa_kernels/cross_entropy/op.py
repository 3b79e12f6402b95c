"""The losses of a linear layer, fused with it."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._core.arguments import as_number, check_constant, check_shape, contiguous_or_none
from .._core.backends import choose_backend
from .._core.dtensors import full_tensor, is_dtensor
from .._core.labels import NO_LABEL, check_loss_options, flat_labels
from .._core.products import product_dtype
from . import cpu_whole, head, probabilities, reference, shortcut, split
from .ignored_rows import on_labelled_rows
from .rows import LossArgs

Route = Callable[[Tensor, Tensor, LossArgs], Tensor]


def flat_head(x: Tensor, weight: Tensor) -> Tensor:
    """Checks x [..., M] against weight [C, M], and returns all of it as a tensor [B, M]."""
    if not (x.dim() and x.is_floating_point()):
        check_shape("x", x, "...", "M")
    check_shape("weight", weight, "C", x.shape[-1])
    if weight.shape[0] == 0:
        raise ValueError("weight must have at least one class")
    x = full_tensor(x)
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def with_leading_axes(loss: Tensor, x: Tensor, reduction: str) -> Tensor:
    return loss.view(x.shape[:-1]) if reduction == "none" and x.dim() != 2 else loss


def head_loss(x: Tensor, rows: Tensor, weight: Tensor, args: LossArgs, by_library: Route) -> Tensor:
    """Picks the route for the caller's x, whose rows are `rows`. `by_library` serves a head that takes no other."""
    if is_dtensor(x) or is_dtensor(weight) or is_dtensor(args.bias):
        from .sharded import sharded_loss  # which imports torch.distributed.tensor

        return sharded_loss(x, rows, weight, args)

    def in_parts(rows: Tensor, args: LossArgs) -> Tensor:
        return (split.split_loss if split.suits(rows, weight, args) else by_library)(rows, weight, args)

    dtype = product_dtype(rows, weight)
    if cpu_whole.suits(rows, None, weight, dtype, args):
        loss = cpu_whole.whole_loss(rows, None, weight, dtype, args)
    else:
        loss = on_labelled_rows(in_parts, rows, weight.numel(), args)
    return with_leading_axes(loss, x, args.reduction)


def _linear_head_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor | None, **options: Any) -> Tensor:
    """Check what both linear losses take, and run the loss. `options` are fields of `LossArgs`."""
    rows = flat_head(x, weight)
    classes = weight.shape[0]
    bias = options["bias"]
    check_shape("bias", bias, classes)
    backend = choose_backend(x, weight, bias, options["class_weight"], target, score)
    if not target.is_floating_point():
        labels = flat_labels(x.shape[:-1], classes, full_tensor(target), full_tensor(score))
        return head_loss(x, rows, weight, LossArgs(*labels, backend=backend, **options), _linear_loss)
    probabilities.check(target, score, x, classes, weight, bias)
    args = LossArgs(target, None, backend=backend, **options)
    loss = probabilities.loss(probabilities.logits(rows, weight, bias, backend), args)
    return with_leading_axes(loss, x, args.reduction)


def _class_weights(name: str, values: Tensor | None, weight: Tensor) -> Tensor | None:
    """Check a constant that has one value for each class, and return it as `LossArgs` holds it."""
    if values is None:
        return None
    check_shape(name, values, *weight.shape[:1])
    check_constant(name, values)
    return full_tensor(values).contiguous()


def _linear_loss(rows: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    if args.backend == "reference":
        return reference.head_loss(rows, weight, args)
    dtype = product_dtype(rows, weight)
    if not rows.dtype == weight.dtype == dtype:
        rows, weight = rows.to(dtype), weight.to(dtype)
    return head.head_loss(rows, weight, args)


def _check_softmax_options(label_smoothing: float, softcap: float | None, z_loss: float, reduction: str) -> None:
    check_loss_options(reduction, label_smoothing)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be None or a finite number above 0, got {softcap}")
    if not z_loss >= 0:
        raise ValueError(f"z_loss must be at least 0, got {z_loss}")


def linear_cross_entropy(
    x: Tensor,  # [..., M]
    weight: Tensor,  # [C, M]
    target: Tensor,  # [...], [..., K] for soft labels, or probabilities [..., C]
    score: Tensor | None = None,  # shaped like target
    *,
    bias: Tensor | None = None,  # [C]
    class_weight: Tensor | None = None,  # [C]
    ignore_index: int = NO_LABEL,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """F.cross_entropy of x @ weight.T + bias, against one label, sparse soft labels or probabilities for each row.

    `softcap=c` turns a logit z into c·tanh(z / c). `z_loss=λ` adds λ·logsumexp² to each labelled row.
    """
    if softcap is None and type(z_loss) is float and z_loss == 0:
        loss = shortcut.loss(
            x, None, weight, bias, target, score, class_weight, False, reduction, label_smoothing, ignore_index
        )
        if loss is not None:
            return loss
    _check_softmax_options(label_smoothing, softcap, z_loss, reduction)
    return _linear_head_loss(
        x,
        weight,
        target,
        score,
        reduction=reduction,
        ignore_index=ignore_index,
        bias=contiguous_or_none(bias),
        class_weight=_class_weights("class_weight", class_weight, weight),
        weighted_mean=class_weight is not None and target.dim() < x.dim(),
        smoothing=as_number("label_smoothing", label_smoothing),
        softcap=0.0 if softcap is None else as_number("softcap", softcap),
        z_loss=as_number("z_loss", z_loss),
    )


def linear_binary_cross_entropy(
    x: Tensor,  # [..., M]
    weight: Tensor,  # [C, M]
    target: Tensor,  # [...], [..., K], or probabilities [..., C]
    score: Tensor | None = None,  # shaped like target
    *,
    bias: Tensor | None = None,  # [C]
    pos_weight: Tensor | None = None,  # [C], or one value for all
    reduction: str = "mean",
) -> Tensor:
    """The binary cross-entropy of x @ weight.T + bias, summed over the classes.

    A labelled class aims at its score, and every other class at 0. So a row without labels has a loss too, and the
    mean is over all rows. `pos_weight` weighs each class's positives, as in F.binary_cross_entropy_with_logits.
    """
    loss = shortcut.loss(x, None, weight, bias, target, score, pos_weight, True, reduction, 0.0, NO_LABEL)
    if loss is not None:
        return loss
    check_loss_options(reduction)
    if pos_weight is not None and pos_weight.shape in ((), (1,)):
        pos_weight = pos_weight.to(x.device).expand(weight.shape[:1])
    pos_weight = _class_weights("pos_weight", pos_weight, weight)
    return _linear_head_loss(
        x,
        weight,
        target,
        score,
        reduction=reduction,
        kind="binary",
        bias=contiguous_or_none(bias),
        class_weight=pos_weight,
    )


class LinearCrossEntropyLoss(nn.Module):
    """`linear_cross_entropy` as a module. It takes the weight when called, so that tied embeddings work."""

    class_weight: Tensor | None

    def __init__(
        self,
        *,
        class_weight: Tensor | None = None,
        ignore_index: int = NO_LABEL,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        _check_softmax_options(label_smoothing, softcap, z_loss, reduction)
        self.register_buffer("class_weight", class_weight)
        self.ignore_index, self.label_smoothing, self.reduction = ignore_index, label_smoothing, reduction
        self.softcap, self.z_loss = softcap, z_loss

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        target: Tensor,
        score: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
    ) -> Tensor:
        """With `num_items_in_batch`, the mean divides by it: the labelled rows of all batches that are accumulated."""
        if num_items_in_batch is not None and self.reduction != "mean":
            raise ValueError(f"num_items_in_batch is the divisor of a mean, but reduction is {self.reduction!r}")
        loss = linear_cross_entropy(
            x,
            weight,
            target,
            score,
            bias=bias,
            class_weight=self.class_weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            z_loss=self.z_loss,
            reduction=self.reduction if num_items_in_batch is None else "sum",
        )
        if num_items_in_batch is None:
            return loss
        if isinstance(num_items_in_batch, Tensor):  # under DataParallel, Trainer gives it the shape [1, 1]
            return loss / num_items_in_batch.to(loss.device).reshape(()).clamp(min=1)
        return loss / max(num_items_in_batch, 1)

    def extra_repr(self) -> str:
        names = "ignore_index", "label_smoothing", "softcap", "z_loss", "reduction"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
