"""The sums over a weight's unlabelled classes, as an operator pair.

It also hands out some of the weight's rows, for the labels, so that both gradients end in one buffer.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import wants_gradient
from .._core.backends import backend_module
from .._core.memory import empty
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference
from .rows import LossArgs, is_transposed
from .spans import Span, Sums

Maybe = Tensor | None


def _kernels(backend: str) -> ModuleType:
    return backend_module("cross_entropy", f"{backend}_unlabelled")


def _whole_classes(weight: Tensor, first_row: int, args: LossArgs) -> tuple[slice, int]:
    """The weight's rows less the sub-centres of a class that it shares with a neighbour, and their first class."""
    start = min(-first_row % args.sub_centers, weight.shape[0])
    stop = start + (weight.shape[0] - start) // args.sub_centers * args.sub_centers
    return slice(start, stop), (first_row + start) // args.sub_centers


def _pick(weight: Tensor, picked: Tensor) -> Tensor:
    """An empty weight gives zeros, which still depend on it."""
    return weight[picked] if weight.shape[0] else weight.sum(0).expand(picked.shape[0], -1).clone()


def _add_picked(d_weight: Tensor, picked: Tensor, d_picked: Tensor) -> None:
    """A row that was picked many times gets its sum in float32, and is rounded once."""
    place = torch.searchsorted(picked.sort().values, picked)
    sums = torch.zeros_like(d_picked).index_add_(0, place, d_picked)
    d_weight[picked] = (d_weight[picked] + sums[place]).to(d_weight.dtype)


def _fake_sums(
    x: Tensor, weight: Tensor, picked: Tensor, first_row: int, all_classes: int, noise_rows: int, dtype: torch.dtype,
    keep: bool, args: LossArgs,
) -> tuple[Tensor, ...]:  # fmt: skip
    total, logit_sum, top, by_scale = (x.new_empty(x.shape[0]) for _ in range(4))
    kept = _kernels(args.backend).new_kept(x, weight[_whole_classes(weight, first_row, args)[0]], dtype, keep, args)
    return total, logit_sum, x.new_empty(picked.shape[0], x.shape[1]), top, by_scale, *kept


@operator(_fake_sums)
def _unlabelled(
    x: Tensor, weight: Tensor, picked: Tensor, first_row: int, all_classes: int, noise_rows: int, dtype: torch.dtype,
    keep: bool, args: LossArgs,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The total, the logits' sum, the picked rows, the top, the total's slope in the scale, and what is kept."""
    kernels, (whole, first_class) = _kernels(args.backend), _whole_classes(weight, first_row, args)
    span = Span(first_class, all_classes, noise_rows, dtype)
    kept, tops = kernels.new_kept(x, weight[whole], dtype, keep, args)
    sums, by_scale = kernels.forward(x, weight[whole], span, (kept, tops), args)
    return sums.total, sums.logit_sum, _pick(weight, picked).float().contiguous(), sums.top, by_scale, kept, tops


def _new_gradients(x: Tensor, weight: Tensor, asked: list[bool], *_: Any) -> tuple[Maybe, Maybe, Maybe]:
    d_weight = None
    if asked[1]:
        d_weight = empty(weight, weight.shape[::-1]).T if is_transposed(weight) else empty(weight, weight.shape)
    return x.new_empty(x.shape) if asked[0] else None, d_weight, x.new_empty(weight.shape[0]) if asked[2] else None


@operator(_new_gradients)
def _unlabelled_backward(
    x: Tensor, weight: Tensor, asked: list[bool], upstream: Tensor, picked: Tensor, d_picked: Maybe, kept: list[Tensor],
    first_row: int, all_classes: int, noise_rows: int, dtype: torch.dtype, args: LossArgs,
) -> tuple[Maybe, Maybe, Maybe]:  # fmt: skip
    """The gradients of x, the weight and the bias. `upstream` [3, B] is the top, and the other sums' gradients."""
    d_x, d_weight, d_bias = _new_gradients(x, weight, asked)
    whole, first_class = _whole_classes(weight, first_row, args)
    span, d_whole = Span(first_class, all_classes, noise_rows, dtype), None
    if d_weight is not None:
        d_weight[: whole.start], d_weight[whole.stop :], d_whole = 0, 0, d_weight[whole]
    _kernels(args.backend).backward(x, weight[whole], span, kept, args, upstream, d_x, d_whole, d_bias)
    if d_weight is not None and d_picked is not None and weight.shape[0]:
        _add_picked(d_weight, picked, d_picked)
    return d_x, d_weight, d_bias


def _backward(saved: Saved, d_total: Maybe, d_logit_sum: Maybe, d_picked: Maybe) -> Gradients:
    of_sums = [torch.zeros_like(saved.top) if gradient is None else gradient for gradient in (d_total, d_logit_sum)]
    asked = [name in saved.needs for name in ("x", "weight", "bias")]
    d_x, d_weight, d_bias = _unlabelled_backward(
        saved.x, saved.weight, asked, torch.stack([saved.top, *of_sums]), saved.picked, d_picked,
        [saved.kept, saved.kept_tops], saved.first_row, saved.all_classes, saved.noise_rows, saved.dtype, saved.args,
    )  # fmt: skip
    d_scale = (of_sums[0] * saved.by_scale).sum() if "scale" in saved.needs else None
    return {"x": d_x, "weight": d_weight, "bias": d_bias, "scale": d_scale}


def _reference(
    x: Tensor, weight: Tensor, picked: Tensor, first_row: int, all_classes: int, noise_rows: int, dtype: torch.dtype,
    keep: bool, args: LossArgs,
) -> tuple[Tensor, ...]:  # fmt: skip
    whole, first_class = _whole_classes(weight, first_row, args)
    sums = reference.unlabelled_sums(x, weight[whole], Span(first_class, all_classes, noise_rows, dtype), args)
    return sums.total, sums.logit_sum, _pick(weight, picked).to(x.dtype), sums.top


register_derivatives(
    _unlabelled,
    _backward,
    lambda *arguments: _reference(*arguments)[:3],
    outputs=("_", "_", "_", "top", "by_scale", "kept", "kept_tops"),
    results=3,
)


def unlabelled_sums(
    x: Tensor, weight: Tensor, picked: Tensor, first_row: int, all_classes: int, noise_rows: int, dtype: torch.dtype,
    args: LossArgs,
) -> tuple[Sums, Tensor]:  # fmt: skip
    """The sums, and weight[picked] in x's dtype. `weight` has the head's rows from `first_row` on."""
    keep = wants_gradient(x, weight, args.bias) and not torch.compiler.is_exporting()  # its size depends on the batch's
    function = _reference if args.backend == "reference" else _unlabelled
    total, logit_sum, rows, top = function(x, weight, picked, first_row, all_classes, noise_rows, dtype, keep, args)[:4]
    return Sums(top, total, logit_sum), rows
