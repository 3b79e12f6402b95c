"""The angular-margin loss."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import as_index, as_number, check_constant, check_shape, contiguous_or_none
from .._core.backends import backend_module, choose_backend
from .._core.dtensors import full_parameter_for_head, full_tensor
from .._core.labels import check_loss_options, flat_labels
from .._core.memory import empty
from .._core.noise import draw_seed
from .._core.products import product_dtype
from .._core.registration import Gradients, Saved, operator, register_derivatives
from ..cross_entropy import by_class, head, probabilities
from ..cross_entropy.op import flat_head, head_loss, with_leading_axes
from ..cross_entropy.reference import margin_cross_entropy
from ..cross_entropy.rows import LossArgs
from . import reference
from .arguments import check_kind, check_radians, split_number, split_scalar


def _new_units(x: Tensor, weight: Tensor, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    return empty(x, x.shape, dtype), empty(weight, weight.shape, dtype)


@operator(_new_units)
def _unit_pair(x: Tensor, weight: Tensor, dtype: torch.dtype, backend: str) -> tuple[Tensor, Tensor]:
    """The rows of both at length 1, in the product's dtype."""
    unit_x, unit_weight = _new_units(x, weight, dtype)
    backend_module("margin", backend).unit_pair(x.contiguous(), None, unit_x, weight.contiguous(), None, unit_weight)
    return unit_x, unit_weight


def _new_unit_gradients(
    x: Tensor, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    return empty(x, 0 if grad_x is None else x.shape), empty(weight, 0 if grad_weight is None else weight.shape)


@operator(_new_unit_gradients)
def _unit_pair_backward(
    x: Tensor, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    d_x, d_weight = _new_unit_gradients(x, weight, grad_x, grad_weight)
    of_x, of_weight = (
        (x.contiguous(), contiguous_or_none(grad_x), d_x),
        (weight.contiguous(), contiguous_or_none(grad_weight), d_weight),
    )
    backend_module("margin", backend).unit_pair(*of_x, *of_weight)
    return d_x, d_weight


def _units_backward(saved: Saved, grad_x: Tensor | None, grad_weight: Tensor | None) -> Gradients:
    d_x, d_weight = _unit_pair_backward(saved.x, saved.weight, grad_x, grad_weight, saved.backend)
    return {"x": None if grad_x is None else d_x, "weight": None if grad_weight is None else d_weight}


register_derivatives(
    _unit_pair,
    _units_backward,
    lambda x, weight, *_: (reference.unit_rows(x.float()), reference.unit_rows(weight.float())),
    outputs=("_", "_"),
    results=2,
)


def _margin_table(
    table: Tensor | None, group: Tensor | None, leading: torch.Size, classes: int
) -> tuple[Tensor | None, Tensor | None]:
    """The class margins as [G, C], and the groups as [B]."""
    check_constant("class_margin", table)
    if group is None:
        if table is None:
            return None, None
        if table.dim() == 2:
            raise ValueError("a class_margin table [G, C] needs group")
        check_shape("class_margin", table, *[classes][: table.dim()])
        return table.expand(1, classes).contiguous(), None
    if table is None:
        raise ValueError(f"group needs a class_margin table of shape [G, {classes}]")
    check_shape("class_margin", table, "G", classes)
    if group.shape != leading:
        raise ValueError(f"group must have shape {list(leading)}, got {list(group.shape)}")
    return table.contiguous(), as_index("group", group).view(-1)


def _seed(seed: int | Tensor | None, device: torch.device) -> Tensor:
    if isinstance(seed, Tensor):
        return as_index("seed", full_tensor(seed)).to(device).reshape(())
    return draw_seed(device) if seed is None else torch.full((), seed, dtype=torch.int64, device=device)


def _margin_loss(rows: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    if args.backend == "reference":
        return margin_cross_entropy(rows, weight, args)
    dtype = product_dtype(rows, weight)
    if by_class.tiles_suit(rows, weight, dtype, args):
        return by_class.tiled_loss(rows, weight, dtype, args)
    unit_x, unit_weight = _unit_pair(rows, weight, dtype, args.backend)
    if not torch.compiler.is_exporting():  # an exported program may be asked for other gradients later
        # Autograd would have both ask for a gradient if either did, and a frozen one would cost a product.
        unit_x = unit_x if rows.requires_grad else unit_x.detach()
        unit_weight = unit_weight if weight.requires_grad else unit_weight.detach()
    return head.head_loss(unit_x, unit_weight, args)


def angular_margin_cross_entropy(
    x: Tensor,  # [..., M]
    weight: Tensor,  # [C·sub_centers, M]
    target: Tensor,  # [...], [..., K] for soft labels, or probabilities [..., C]
    score: Tensor | None = None,  # shaped like target
    *,
    class_margin: float | Tensor = 0.0,  # a number, [C] or [G, C]
    group: Tensor | None = None,  # [...]
    target_margin: float | Tensor | None = None,  # a number, or shaped like target
    blend: float | Tensor = 1.0,
    noise_std: float = 0.0,
    seed: int | Tensor | None = None,
    scale: float | Tensor = 16.0,
    kind: str = "arc",
    sub_centers: int = 1,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of margin logits on the cosines between x's and weight's rows.

    Every class gets class_margin + N(0, noise_std). At a labelled class that margin m becomes
    (1 − blend)·m + blend·target_margin. A class's cosine is the largest among its `sub_centers` rows of the weight.
    Among probabilities, every class that is above its row's smallest counts as labelled.
    """
    rows, device, leading = flat_head(x, weight), x.device, x.shape[:-1]
    check_loss_options(reduction)
    check_kind(kind, sub_centers)
    check_radians("class_margin", class_margin)
    check_radians("target_margin", target_margin)
    if weight.shape[0] % sub_centers:
        raise ValueError(f"weight must have sub_centers={sub_centers} rows for each class, got {weight.shape[0]} rows")
    noise_std = as_number("noise_std", noise_std)
    if not noise_std >= 0:
        raise ValueError(f"noise_std must be at least 0, got {noise_std}")

    classes = weight.shape[0] // sub_centers
    if target.is_floating_point():
        probabilities.check(target, score, x, classes, weight)
        labels = target.reshape(rows.shape[0], classes)
    else:
        labels, score = flat_labels(leading, classes, full_tensor(target), full_tensor(score))
    table, fixed_class_margin = split_number(class_margin, device)
    table, group = _margin_table(table, full_tensor(group), leading, classes)
    label_margin, fixed_target_margin = split_number(0.0 if target_margin is None else target_margin, device)
    if label_margin is not None:
        if label_margin.dim() == 0:
            label_margin = full_parameter_for_head(label_margin, x, weight)
        elif label_margin.shape == (1,):  # FSDP2 takes no 0-d parameter
            label_margin = label_margin[0]
        if label_margin.dim():
            check_shape("target_margin", label_margin, *target.shape)
        label_margin = label_margin.expand(target.shape).reshape(labels.shape).contiguous()
    check_constant("blend", blend if isinstance(blend, Tensor) else None)
    share, fixed_blend = split_scalar("blend", 0.0 if target_margin is None else blend, device)
    learned_scale, fixed_scale = split_scalar("scale", scale, device)
    args = LossArgs(
        labels,
        score,
        reduction=reduction,
        backend=choose_backend(x, weight, labels, score, table, group, label_margin),
        kind=kind,
        sub_centers=sub_centers,
        class_margin=table,
        fixed_class_margin=fixed_class_margin,
        group=group,
        seed=_seed(seed, device) if noise_std > 0 else None,
        noise_std=noise_std,
        target_margin=label_margin,
        fixed_target_margin=fixed_target_margin,
        blend=share,
        fixed_blend=fixed_blend,
        scale=learned_scale,
        fixed_scale=fixed_scale,
    )
    if target.is_floating_point():
        loss = probabilities.loss(reference.logits_for_probabilities(rows, weight, args), args)
        return with_leading_axes(loss, x, reduction)
    return head_loss(x, rows, weight, args, _margin_loss)
