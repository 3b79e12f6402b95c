"""A library product, a row kernel that overwrites it with its gradient, and two more products."""

from torch import Tensor

from .._core.arguments import check_shape, wants_gradient
from .._core.backends import choose
from .._core.labels import as_labels, check_options, reduced
from .._core.products import product_dtype
from . import chunked, reference, whole
from .rows import LossArgs


def head_loss(x: Tensor, weight: Tensor, rows: LossArgs, reduction: str, backend: str) -> Tensor:
    """The loss of x @ weight.T. The arguments are checked, and x and weight have the product's dtype."""
    if not wants_gradient(x, weight, rows.table, rows.score, rows.target_margin):
        plan = chunked.VALUE
    elif x.shape[0] * weight.shape[0] * x.element_size() <= chunked.CHUNK_BYTES:
        return whole.head_loss(x, weight, *rows, reduction, backend)[0]
    else:
        plan = chunked.RECOMPUTE if reduction == "none" else chunked.EARLY
    needs = [wants_gradient(x), wants_gradient(weight), wants_gradient(rows.table)]
    return reduced(chunked.chunked_head_loss(x, weight, *rows, plan, needs, backend)[0], rows.target, reduction)


def check_head(x: Tensor, weight: Tensor) -> None:
    check_shape("x", x, "B", "M")
    check_shape("weight", weight, "C", x.shape[1])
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
    check_shape("bias", bias, weight.shape[0])
    check_options(reduction, label_smoothing)
    target, score = as_labels(target, score, x.shape[0])
    backend = choose(x, weight, bias, target)
    if backend == "reference":
        loss = reference.linear_cross_entropy(x, weight, bias, target, score, label_smoothing)
        return reduced(loss, target, reduction)
    dtype = product_dtype(x, weight)
    table = None if bias is None else bias.float().contiguous()[None]
    rows = LossArgs(target, score.float(), table, smoothing=float(label_smoothing))
    return head_loss(x.to(dtype), weight.to(dtype), rows, reduction, backend)
