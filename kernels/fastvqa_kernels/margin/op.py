"""The angular-margin loss. It checks the call, and hands it to the heads of cross_entropy/ as a `LossArgs`.

That record holds an option which may be a number or a tensor as two fields: the tensor or None, and a `fixed_` number.
"""

import torch
from torch import Tensor

from .._core.arguments import as_index, as_number, check_constant, check_shape
from .._core.backends import choose_backend
from .._core.dtensors import full_parameter_for_head, full_tensor
from .._core.labels import check_loss_options, flat_labels
from .._core.noise import draw_seed
from .._core.products import product_dtype
from ..cross_entropy import by_class, head, probabilities
from ..cross_entropy.op import flat_head, head_loss, with_leading_axes
from ..cross_entropy.reference import margin_cross_entropy
from ..cross_entropy.rows import LossArgs
from . import reference
from .arguments import check_kind, check_radians, split_number, split_scalar
from .normalise import unit_pair


def _checked_class_margins(
    table: Tensor | None, group: Tensor | None, leading: torch.Size, classes: int
) -> tuple[Tensor | None, Tensor | None]:
    """Return the class margins as a table [G, C], and each row's group [B]. Either is None if it was not given."""
    check_constant("class_margin", table)
    if table is None:
        if group is not None:
            raise ValueError(f"group needs a class_margin table of shape [G, {classes}]")
        return None, None
    if group is None:
        if table.dim() == 2:
            raise ValueError("a class_margin table [G, C] needs group")
        if table.dim() > 0:
            check_shape("class_margin", table, classes)
        return table.expand(1, classes).contiguous(), None
    check_shape("class_margin", table, "G", classes)
    if group.shape != leading:
        raise ValueError(f"group must have shape {list(leading)}, got {list(group.shape)}")
    return table.contiguous(), as_index("group", group).view(-1)


def _margin_of_each_label(margin: Tensor, target: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Return a target margin, which is one value or one for each label, in the target's shape."""
    if margin.dim() == 0:
        margin = full_parameter_for_head(margin, x, weight)
    elif margin.shape == (1,):  # FSDP2 takes no 0-d parameter
        margin = margin[0]
    else:
        check_shape("target_margin", margin, *target.shape)
    return margin.expand(target.shape)


def _seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    """Return the noise's seed as a 0-d tensor on the device. Without one, draw it from torch's generator."""
    if seed is None:
        return draw_seed(device)
    if isinstance(seed, Tensor):
        return as_index("seed", full_tensor(seed)).to(device).reshape(())
    return torch.full((), seed, dtype=torch.int64, device=device)


def _margin_loss(rows: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of rows [B, M] and a weight, neither normalised yet, where `head_loss` has no faster route."""
    if args.backend == "reference":
        return margin_cross_entropy(rows, weight, args)
    dtype = product_dtype(rows, weight)
    if by_class.tiles_suit(rows, weight, dtype, args):
        return by_class.tiled_loss(rows, weight, dtype, args)
    unit_x, unit_weight = unit_pair(rows, weight, dtype, args.backend)
    # Autograd would have both ask for a gradient if either did, and a frozen one would cost a product.
    # An exported program keeps both, since it may be asked for other gradients later.
    if not torch.compiler.is_exporting():
        if not rows.requires_grad:
            unit_x = unit_x.detach()
        if not weight.requires_grad:
            unit_weight = unit_weight.detach()
    return head.head_loss(unit_x, unit_weight, args)


def angular_margin_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    score: Tensor | None = None,
    *,
    class_margin: float | Tensor = 0.0,
    group: Tensor | None = None,
    target_margin: float | Tensor | None = None,
    blend: float | Tensor = 1.0,
    noise_std: float = 0.0,
    seed: int | Tensor | None = None,
    scale: float | Tensor = 16.0,
    kind: str = "arc",
    sub_centers: int = 1,
    reduction: str = "mean",
) -> Tensor:
    """Compute the cross-entropy of margin logits on the cosines between the rows of x and of the weight.

    Every class gets the margin m = class_margin + N(0, noise_std). Given a `target_margin`, a labelled class gets
    (1 − blend)·m + blend·target_margin instead. Margins are in radians.

    Args:
        x: The features, [..., M]. They need not be normalised.
        weight: The classes' weights, [C·sub_centers, M]. It may be a DTensor that is sharded by class.
        target: One integer label for each row, [...], or K of them, [..., K], where −100 means no label. A
            floating-point target holds class probabilities, [..., C], and then every class above its row's smallest
            counts as labelled.
        score: What each integer label counts for, shaped like `target`. It defaults to 1.
        class_margin: The margin of every class, labelled or not: a number, [C], or a table [G, C]. It gets no gradient.
        group: The line of that table that each row takes, [...].
        target_margin: The margin of the labelled classes: one value, or a tensor shaped like `target`.
        blend: The weight of `target_margin` at a labelled class. As a 0-d tensor it can change without recompiling. It
            gets no gradient.
        noise_std: The standard deviation of the Gaussian noise in the class margins.
        seed: The noise depends on this, the row and the class, and is the same on every back end. If it is None, one
            is drawn from torch's generator.
        scale: The scale s of the logits: a number, or a tensor of one value.
        kind: "arc" for the logits s·cos(θ + m), or "cos" for s·(cos θ − m).
        sub_centers: How many adjacent rows of the weight each class has. The nearest gives its cosine.
        reduction: "mean" over the rows that have a label, "sum", or "none".

    Returns:
        The loss: 0-d, or [...] with `reduction="none"`.

    Raises:
        TypeError: If a tensor has the wrong kind of dtype, or the target looks like one-hot integers.
        ValueError: If a shape is wrong, an option is out of range, a number given as a margin is beyond ±π, or an
            argument that gets no gradient requires one.
    """
    rows = flat_head(x, weight)
    device = x.device
    leading = x.shape[:-1]
    check_loss_options(reduction)
    check_kind(kind, sub_centers)
    check_radians("class_margin", class_margin)
    check_radians("target_margin", target_margin)
    if weight.shape[0] % sub_centers:
        raise ValueError(f"weight must have sub_centers={sub_centers} rows for each class, got {weight.shape[0]} rows")
    noise_std = as_number("noise_std", noise_std)
    if not noise_std >= 0:
        raise ValueError(f"noise_std must be at least 0, got {noise_std}")
    if isinstance(blend, Tensor):
        check_constant("blend", blend)

    classes = weight.shape[0] // sub_centers
    has_probabilities = target.is_floating_point()
    if has_probabilities:
        probabilities.check(target, score, x, classes, weight)
        labels = target.reshape(rows.shape[0], classes)
    else:
        labels, score = flat_labels(leading, classes, full_tensor(target), full_tensor(score))

    class_table, fixed_class_margin = split_number(class_margin, device)
    class_table, group = _checked_class_margins(class_table, full_tensor(group), leading, classes)
    if target_margin is None:  # the labelled classes then keep their class margins
        target_margin = 0.0
        blend = 0.0
    label_margins, fixed_target_margin = split_number(target_margin, device)
    if label_margins is not None:
        label_margins = _margin_of_each_label(label_margins, target, x, weight).reshape(labels.shape).contiguous()
    blend_tensor, fixed_blend = split_scalar("blend", blend, device)
    scale_tensor, fixed_scale = split_scalar("scale", scale, device)

    args = LossArgs(
        labels,
        score,
        reduction=reduction,
        backend=choose_backend(x, weight, labels, score, class_table, group, label_margins),
        kind=kind,
        sub_centers=sub_centers,
        class_margin=class_table,
        fixed_class_margin=fixed_class_margin,
        group=group,
        seed=_seed_tensor(seed, device) if noise_std > 0 else None,
        noise_std=noise_std,
        target_margin=label_margins,
        fixed_target_margin=fixed_target_margin,
        blend=blend_tensor,
        fixed_blend=fixed_blend,
        scale=scale_tensor,
        fixed_scale=fixed_scale,
    )
    if has_probabilities:
        loss = probabilities.loss(reference.logits_for_probabilities(rows, weight, args), args)
        return with_leading_axes(loss, x, reduction)
    return head_loss(x, rows, weight, args, _margin_loss)
