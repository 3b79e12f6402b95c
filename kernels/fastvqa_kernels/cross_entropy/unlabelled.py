"""The softmax's sums over the classes that are not among each row's labels, as an operator with derivatives.

It is the fused half of split.py. The operator also returns some picked rows of the weight, from which the caller
computes the labels' logits. That way both parts of the weight's gradient end in one buffer.

The weight may be one process's shard, which begins at `first_row` of the whole head's. A class has `sub_centers`
consecutive rows, and one that the shard holds only in part is left out of the sums. The back ends are in
cpu_unlabelled.py and triton_unlabelled.py. Shapes have B rows and M features.
"""

from types import ModuleType

import torch
from torch import Tensor

from .._core.arguments import wants_gradient
from .._core.backends import backend_module
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference
from .rows import GradientBuffers, LossArgs, new_weight_gradient
from .spans import Span, Sums

_HeadGradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of x, the weight and the bias


def _kernels(backend: str) -> ModuleType:
    return backend_module("cross_entropy", f"{backend}_unlabelled")


def _whole_classes(weight: Tensor, first_row: int, args: LossArgs) -> tuple[slice, int]:
    """Return the rows of the classes that this shard holds in full, and the first of those classes."""
    start = min(-first_row % args.sub_centers, weight.shape[0])
    stop = start + (weight.shape[0] - start) // args.sub_centers * args.sub_centers
    return slice(start, stop), (first_row + start) // args.sub_centers


def _pick(weight: Tensor, picked: Tensor) -> Tensor:
    """Return weight[picked]. An empty shard gives zeros, which still depend on it, so that it gets a gradient."""
    if weight.shape[0] == 0:
        return weight.sum(0).expand(picked.shape[0], -1).clone()
    return weight[picked]


def _add_picked(d_weight: Tensor, picked: Tensor, d_picked: Tensor) -> None:
    """Add the picked rows' gradients to the weight's. A row picked many times is summed in float32 and rounded once."""
    slot = torch.searchsorted(picked.sort().values, picked)  # the same for all picks of one row
    sums = torch.zeros_like(d_picked).index_add_(0, slot, d_picked)
    d_weight[picked] = (d_weight[picked] + sums[slot]).to(d_weight.dtype)


def _fake_sums(
    x: Tensor,
    weight: Tensor,
    picked: Tensor,
    first_row: int,
    all_classes: int,
    noise_rows: int,
    dtype: torch.dtype,
    keep: bool,
    args: LossArgs,
) -> tuple[Tensor, ...]:
    total, logit_sum, max_logit, total_by_scale = (x.new_empty(x.shape[0]) for _ in range(4))
    picked_rows = x.new_empty(picked.shape[0], x.shape[1])
    whole, _ = _whole_classes(weight, first_row, args)
    kept = _kernels(args.backend).new_kept(x, weight[whole], dtype, keep, args)
    return total, logit_sum, picked_rows, max_logit, total_by_scale, *kept


@operator(_fake_sums)
def _unlabelled(
    x: Tensor,
    weight: Tensor,
    picked: Tensor,
    first_row: int,
    all_classes: int,
    noise_rows: int,
    dtype: torch.dtype,
    keep: bool,
    args: LossArgs,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Compute what `unlabelled_sums` returns, and with `keep` store as many logits as may wait for the backward pass.

    Returns:
        First the differentiable results: the total, the logits' sum and the picked rows. Then the largest logit, the
        total's derivative by the scale, and the two tensors of the back end's `new_kept`.
    """
    kernels = _kernels(args.backend)
    whole, first_class = _whole_classes(weight, first_row, args)
    span = Span(first_class, all_classes, noise_rows, dtype)
    kept_logits, kept_maxima = kernels.new_kept(x, weight[whole], dtype, keep, args)
    sums, total_by_scale = kernels.forward(x, weight[whole], span, (kept_logits, kept_maxima), args)
    picked_rows = _pick(weight, picked).float().contiguous()
    return sums.total, sums.logit_sum, picked_rows, sums.max_logit, total_by_scale, kept_logits, kept_maxima


def _new_gradients(x: Tensor, weight: Tensor, asked: list[bool], *_: object) -> _HeadGradients:
    wants_x, wants_weight, wants_bias = asked
    return (
        x.new_empty(x.shape) if wants_x else None,
        new_weight_gradient(weight) if wants_weight else None,
        x.new_empty(weight.shape[0]) if wants_bias else None,
    )


@operator(_new_gradients)
def _unlabelled_backward(
    x: Tensor,
    weight: Tensor,
    asked: list[bool],
    upstream: Tensor,
    picked: Tensor,
    d_picked: Tensor | None,
    kept: list[Tensor],
    first_row: int,
    all_classes: int,
    noise_rows: int,
    dtype: torch.dtype,
    args: LossArgs,
) -> _HeadGradients:
    """Return the gradients that are `asked` for, and None for the others.

    `upstream` [3, B] holds the largest logit, and the gradients of the total and of the logits' sum.
    """
    d_x, d_weight, d_bias = _new_gradients(x, weight, asked)
    whole, first_class = _whole_classes(weight, first_row, args)
    span = Span(first_class, all_classes, noise_rows, dtype)
    d_whole = None
    if d_weight is not None:
        d_weight[: whole.start] = 0
        d_weight[whole.stop :] = 0
        d_whole = d_weight[whole]
    _kernels(args.backend).backward(x, weight[whole], span, kept, args, upstream, GradientBuffers(d_x, d_whole, d_bias))
    if d_weight is not None and d_picked is not None and weight.shape[0]:
        _add_picked(d_weight, picked, d_picked)
    return d_x, d_weight, d_bias


def _backward(saved: Saved, d_total: Tensor | None, d_logit_sum: Tensor | None, d_picked: Tensor | None) -> Gradients:
    if d_total is None:
        d_total = torch.zeros_like(saved.max_logit)
    if d_logit_sum is None:
        d_logit_sum = torch.zeros_like(saved.max_logit)
    d_x, d_weight, d_bias = _unlabelled_backward(
        saved.x,
        saved.weight,
        [name in saved.needs for name in ("x", "weight", "bias")],
        torch.stack([saved.max_logit, d_total, d_logit_sum]),
        saved.picked,
        d_picked,
        [saved.kept_logits, saved.kept_maxima],
        saved.first_row,
        saved.all_classes,
        saved.noise_rows,
        saved.dtype,
        saved.args,
    )
    gradients = {"x": d_x, "weight": d_weight, "bias": d_bias}
    if "scale" in saved.needs:
        gradients["scale"] = (d_total * saved.total_by_scale).sum()
    return gradients


def _reference(
    x: Tensor,
    weight: Tensor,
    picked: Tensor,
    first_row: int,
    all_classes: int,
    noise_rows: int,
    dtype: torch.dtype,
    keep: bool,
    args: LossArgs,
) -> tuple[Tensor, ...]:
    """Return the first four outputs of `_unlabelled`, by plain PyTorch."""
    whole, first_class = _whole_classes(weight, first_row, args)
    sums = reference.unlabelled_sums(x, weight[whole], Span(first_class, all_classes, noise_rows, dtype), args)
    return sums.total, sums.logit_sum, _pick(weight, picked).to(x.dtype), sums.max_logit


register_derivatives(
    _unlabelled,
    _backward,
    lambda *arguments: _reference(*arguments)[:3],
    outputs=("_", "_", "_", "max_logit", "total_by_scale", "kept_logits", "kept_maxima"),
    results=3,
)


def unlabelled_sums(
    x: Tensor,
    weight: Tensor,
    args: LossArgs,
    *,
    picked: Tensor,
    first_row: int,
    all_classes: int,
    noise_rows: int,
    dtype: torch.dtype,
) -> tuple[Sums, Tensor]:
    """Return the sums over this shard's unlabelled classes, and weight[picked] in x's dtype.

    Args:
        x: The batch, [B, M], in at least float32. For a margin, its rows have length 1.
        weight: The shard's rows of the weight, not normalised.
        args: The labels, with NO_LABEL for a missing one, and the options. Its bias is the shard's.
        picked: Indices of the shard's rows.
        first_row: Where the shard begins in the whole weight.
        all_classes: The number of classes in the whole head.
        noise_rows: The margins' noise repeats after so many rows.
        dtype: The dtype of the matrix products.
    """
    # How much is kept depends on the batch's size, which an exported program does not know.
    keep = wants_gradient(x, weight, args.bias) and not torch.compiler.is_exporting()
    function = _reference if args.backend == "reference" else _unlabelled
    outputs = function(x, weight, picked, first_row, all_classes, noise_rows, dtype, keep, args)
    total, logit_sum, picked_rows, max_logit = outputs[:4]
    return Sums(max_logit, total, logit_sum), picked_rows
