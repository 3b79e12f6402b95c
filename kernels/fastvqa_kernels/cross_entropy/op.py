"""The public losses of a linear layer, fused with it. They check a call, and choose the route that serves it.

Shapes have M features, C classes and K labels to a row. The leading axes "..." are flattened to B rows.
"""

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

Route = Callable[[Tensor, Tensor, LossArgs], Tensor]  # from the rows [B, M], the weight and the arguments to the loss


def flat_head(x: Tensor, weight: Tensor) -> Tensor:
    """Check x [..., M] against the weight [C, M], and return x's rows as a plain tensor [B, M]."""
    if x.dim() == 0 or not x.is_floating_point():
        check_shape("x", x, "...", "M")  # which raises
    check_shape("weight", weight, "C", x.shape[-1])
    if weight.shape[0] == 0:
        raise ValueError("weight must have at least one class")
    x = full_tensor(x)
    if x.dim() == 2:
        return x
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def with_leading_axes(loss: Tensor, x: Tensor, reduction: str) -> Tensor:
    """Return the rows' losses [B] in the shape of x's leading axes, or a reduced loss as it is."""
    if reduction == "none" and x.dim() != 2:
        return loss.view(x.shape[:-1])
    return loss


def head_loss(x: Tensor, rows: Tensor, weight: Tensor, args: LossArgs, by_library: Route) -> Tensor:
    """Choose the route for a head with integer labels, and return its loss.

    Args:
        x: The caller's input, [..., M], which may be a DTensor.
        rows: The same input as `flat_head` returns it.
        weight: The head's weight, [C, M], which may be a DTensor.
        args: The checked labels and options.
        by_library: The route on the library's matrix products, which serves any head that suits no other.
    """
    if is_dtensor(x) or is_dtensor(weight) or is_dtensor(args.bias):
        from .sharded import sharded_loss  # imported late, since it loads torch.distributed.tensor

        return sharded_loss(x, rows, weight, args)

    def in_tiles_or_by_library(rows: Tensor, args: LossArgs) -> Tensor:
        if split.suits(rows, weight, args):
            return split.split_loss(rows, weight, args)
        return by_library(rows, weight, args)

    dtype = product_dtype(rows, weight)
    if cpu_whole.suits(rows, None, weight, dtype, args):
        loss = cpu_whole.whole_loss(rows, None, weight, dtype, args)
    else:
        loss = on_labelled_rows(in_tiles_or_by_library, rows, weight.numel(), args)
    return with_leading_axes(loss, x, args.reduction)


def _linear_head_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor | None, **options: Any) -> Tensor:
    """Check what both linear losses take, and return the loss. `options` are fields of `LossArgs`."""
    rows = flat_head(x, weight)
    classes = weight.shape[0]
    bias = options["bias"]
    check_shape("bias", bias, classes)
    backend = choose_backend(x, weight, bias, options["class_weight"], target, score)
    if target.is_floating_point():
        probabilities.check(target, score, x, classes, weight, bias)
        args = LossArgs(target, None, backend=backend, **options)
        loss = probabilities.loss(probabilities.logits(rows, weight, bias, backend), args)
        return with_leading_axes(loss, x, args.reduction)
    target, score = flat_labels(x.shape[:-1], classes, full_tensor(target), full_tensor(score))
    return head_loss(x, rows, weight, LossArgs(target, score, backend=backend, **options), _loss_by_library)


def _checked_class_weights(name: str, values: Tensor | None, weight: Tensor) -> Tensor | None:
    """Check a constant that has one value for each class, and return it as `LossArgs` holds it."""
    if values is None:
        return None
    check_shape(name, values, *weight.shape[:1])
    check_constant(name, values)
    return full_tensor(values).contiguous()


def _loss_by_library(rows: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return a linear head's loss, computed with the library's matrix products."""
    if args.backend == "reference":
        return reference.head_loss(rows, weight, args)
    dtype = product_dtype(rows, weight)
    if not rows.dtype == weight.dtype == dtype:
        rows = rows.to(dtype)
        weight = weight.to(dtype)
    return head.head_loss(rows, weight, args)


def _check_softmax_options(label_smoothing: float, softcap: float | None, z_loss: float, reduction: str) -> None:
    check_loss_options(reduction, label_smoothing)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be None or a finite number above 0, got {softcap}")
    if not z_loss >= 0:
        raise ValueError(f"z_loss must be at least 0, got {z_loss}")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    score: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = NO_LABEL,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """Return `F.cross_entropy` of the logits x @ weight.T + bias, fused with that product.

    Args:
        x: The inputs, [..., M].
        weight: The layer's weight, [C, M].
        target: Integers [...] for one label to a row, integers [..., K] for up to K soft labels to a row, or
            floating-point class probabilities [..., C].
        score: The weight of each integer label in its row's loss, shaped like `target`. None means 1.
        bias: The layer's bias, [C]. A bias of −inf masks its class.
        class_weight: Each class's weight, [C], as `weight` in `F.cross_entropy`. It gets no gradient.
        ignore_index: The entry of `target` that means no label.
        label_smoothing: The fraction of each label that is spread over all classes, from 0 to 1.
        softcap: If given as c, each logit z becomes c·tanh(z / c).
        z_loss: If λ is above 0, each labelled row's loss gains λ·logsumexp(logits)².
        reduction: "none", "sum" or "mean". The mean is over the rows that have a label, and is 0 if none has. With
            `class_weight` and one label to a row, it divides by the labels' class weights, as torch does.

    Returns:
        The loss, in float32 unless an input is float64: a scalar, or [...] for the reduction "none".

    Raises:
        TypeError: If a tensor has the wrong kind of dtype, or `target` looks like one-hot integers.
        ValueError: If a shape, a device or an option is wrong.
    """
    if softcap is None and type(z_loss) is float and z_loss == 0:
        loss = shortcut.loss(
            x,
            None,
            weight,
            bias,
            target,
            score,
            class_weight,
            binary=False,
            reduction=reduction,
            smoothing=label_smoothing,
            ignore_index=ignore_index,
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
        class_weight=_checked_class_weights("class_weight", class_weight, weight),
        weighted_mean=class_weight is not None and target.dim() < x.dim(),
        smoothing=as_number("label_smoothing", label_smoothing),
        softcap=0.0 if softcap is None else as_number("softcap", softcap),
        z_loss=as_number("z_loss", z_loss),
    )


def linear_binary_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    score: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the binary cross-entropy of the logits x @ weight.T + bias, summed over the classes.

    A labelled class has its score as its target, and every other class has 0. So a row without labels has a loss too.

    Args:
        x: The inputs, [..., M].
        weight: The layer's weight, [C, M].
        target: Integers [...] or [..., K] for each row's labels, with −100 for no label, or floating-point
            probabilities [..., C].
        score: Each integer label's target probability, shaped like `target`. None means 1.
        bias: The layer's bias, [C]. A bias of −inf masks its class.
        pos_weight: The weight of each class's positives, as in `F.binary_cross_entropy_with_logits`: [C], or one
            value for all. It gets no gradient.
        reduction: "none", "sum" or "mean". The mean is over all rows, and not over the classes.

    Returns:
        The loss, in float32 unless an input is float64: a scalar, or [...] for the reduction "none".

    Raises:
        TypeError: If a tensor has the wrong kind of dtype, or `target` looks like one-hot integers.
        ValueError: If a shape, a device or an option is wrong.
    """
    loss = shortcut.loss(
        x,
        None,
        weight,
        bias,
        target,
        score,
        pos_weight,
        binary=True,
        reduction=reduction,
        smoothing=0.0,
        ignore_index=NO_LABEL,
    )
    if loss is not None:
        return loss
    check_loss_options(reduction)
    if pos_weight is not None and pos_weight.shape in ((), (1,)):
        pos_weight = pos_weight.to(x.device).expand(weight.shape[:1])
    return _linear_head_loss(
        x,
        weight,
        target,
        score,
        reduction=reduction,
        kind="binary",
        bias=contiguous_or_none(bias),
        class_weight=_checked_class_weights("pos_weight", pos_weight, weight),
    )


class LinearCrossEntropyLoss(nn.Module):
    """`linear_cross_entropy` as a module. It takes the layer's weight when it is called, so tied embeddings work.

    Args:
        class_weight: Each class's weight, [C]. It is kept as a buffer.
        ignore_index: The entry of the target that means no label.
        label_smoothing: The fraction of each label that is spread over all classes, from 0 to 1.
        softcap: If given as c, each logit z becomes c·tanh(z / c).
        z_loss: If λ is above 0, each labelled row's loss gains λ·logsumexp(logits)².
        reduction: "none", "sum" or "mean".

    Raises:
        ValueError: If an option is out of range.
    """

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
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.softcap = softcap
        self.z_loss = z_loss
        self.reduction = reduction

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
        """Return the cross-entropy of the logits x @ weight.T + bias.

        Args:
            x: The inputs, [..., M].
            weight: The layer's weight, [C, M].
            target: Integer labels [...] or [..., K], or class probabilities [..., C].
            score: The weight of each integer label, shaped like `target`. None means 1.
            bias: The layer's bias, [C].
            num_items_in_batch: If given, the mean divides by this. Under gradient accumulation, pass the number of
                labelled rows in all the accumulated batches, as transformers' Trainer does.

        Returns:
            The loss: a scalar, or [...] for the reduction "none".

        Raises:
            ValueError: If `num_items_in_batch` is given and the reduction is not "mean".
        """
        reduction = self.reduction
        if num_items_in_batch is not None:
            if reduction != "mean":
                raise ValueError(f"num_items_in_batch is the divisor of a mean, but reduction is {reduction!r}")
            reduction = "sum"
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
            reduction=reduction,
        )
        if num_items_in_batch is None:
            return loss
        if isinstance(num_items_in_batch, Tensor):  # under DataParallel, Trainer gives it the shape [1, 1]
            return loss / num_items_in_batch.to(loss.device).reshape(()).clamp(min=1)
        return loss / max(num_items_in_batch, 1)

    def extra_repr(self) -> str:
        """Return the options, for printing the module."""
        names = ("ignore_index", "label_smoothing", "softcap", "z_loss", "reduction")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
