"""The records that a head's loss passes between its routes and its kernels, and helpers for its gradients.

A head is a last layer, x @ weight.T. Shapes have B rows, M features, C classes, K labels to a row and G groups.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.labels import NO_LABEL
from .._core.memory import empty
from .._core.registration import Gradients, Saved

MAX_MARGIN = 3.1416  # π, rounded up. A larger margin can only be in degrees.
MARGIN_KINDS = ("arc", "cos")  # ArcFace's cos(θ + m) and CosFace's cos θ − m
PARTIALS_INPUTS = ("score", "target_margin", "scale")  # the inputs whose gradients `RowResults.partials` holds


class LossArgs(NamedTuple):
    """The checked arguments of a head's loss, apart from x and the weight. Its tensors are contiguous.

    A `fixed_` number is used where the tensor of the same name is None. That spares a GPU the launch that would turn
    the number into a tensor.
    """

    target: Tensor  # [B, K]: each label's class, or `ignore_index`
    score: Tensor | None  # [B, K]: each label's weight; None means 1
    reduction: str
    backend: str
    kind: str = "softmax"  # or "binary", or one of MARGIN_KINDS
    ignore_index: int = NO_LABEL
    bias: Tensor | None = None  # [C], for "softmax" and "binary"
    class_weight: Tensor | None = None  # [C]: for "softmax" each class's weight, and for "binary" that of its positives

    # For "softmax"
    weighted_mean: bool = False  # whether a row adds its label's class weight to the mean's divisor, in the place of 1
    smoothing: float = 0.0
    softcap: float = 0.0  # 0 means no cap
    z_loss: float = 0.0

    # For the margins. Each class has the margin m = class_margin + N(0, noise_std), and a labelled class has
    # (1 − blend)·m + blend·target_margin.
    sub_centers: int = 1  # each class has so many consecutive rows of the weight, of which the nearest counts
    class_margin: Tensor | None = None  # [G, C]
    fixed_class_margin: float = 0.0
    group: Tensor | None = None  # [B]: the row of `class_margin` that each row of x uses
    seed: Tensor | None = None  # 0-d; None means no noise
    noise_std: float = 0.0
    target_margin: Tensor | None = None  # [B, K]
    fixed_target_margin: float = 0.0
    blend: Tensor | None = None  # 0-d
    fixed_blend: float = 0.0
    scale: Tensor | None = None  # 0-d: what the cosines are multiplied by
    fixed_scale: float = 1.0


class RowResults(NamedTuple):
    """What a kernel writes for each row, in float32."""

    losses: Tensor  # [B]
    counts: Tensor  # [B]: what each row adds to the mean's divisor
    partials: Tensor  # [B, 1 + 2K]: the row's loss differentiated by the scale, its K scores and its K target margins

    @staticmethod
    def empty(target: Tensor) -> "RowResults":
        """Allocate the results for these labels [B, K]."""
        rows, labels = target.shape
        return RowResults(
            target.new_empty(rows, dtype=torch.float32),
            target.new_empty(rows, dtype=torch.float32),
            target.new_empty(rows, 1 + 2 * labels, dtype=torch.float32),
        )


class Needs(NamedTuple):
    """Which gradients are asked for. Operators take these fields as a list, under the name `asked`."""

    x: bool
    weight: bool
    bias: bool
    partials: bool  # any of PARTIALS_INPUTS


class GradientBuffers(NamedTuple):
    """The gradients for a kernel to fill. One that is not asked for is None."""

    x: Tensor | None  # [B, M]
    weight: Tensor | None  # [C, M]
    bias: Tensor | None  # [C]


class ScaledRows(NamedTuple):
    """Tensors in which each row is multiplied by the gradient of that row's loss. One that is not needed is None."""

    x: Tensor | None  # [B, M], for the weight's gradient
    ones: Tensor | None  # [1, B], in x's dtype: the bias's input, for its gradient
    partials: Tensor | None  # [B, 1 + 2K]


def shifts_every_class(args: LossArgs) -> bool:
    """Return whether the unlabelled classes have a margin too."""
    return args.class_margin is not None or args.seed is not None or args.fixed_class_margin != 0


def is_transposed(weight: Tensor) -> bool:
    """Return whether this matrix is stored column by column."""
    row_stride, column_stride = weight.stride()
    return row_stride == 1 and column_stride != 1


def new_weight_gradient(weight: Tensor, dtype: torch.dtype | None = None, may_transpose: bool = True) -> Tensor:
    """Allocate a weight's gradient. That of a transposed weight is transposed too, which spares autograd a copy."""
    if may_transpose and is_transposed(weight):
        return empty(weight, weight.shape[::-1], dtype).T
    return empty(weight, weight.shape, dtype)


def asked_gradients(saved: Saved) -> list[bool]:
    """Return the fields of `Needs` for a backward pass."""
    needs = saved.needs
    return ["x" in needs, "weight" in needs, "bias" in needs, not needs.isdisjoint(PARTIALS_INPUTS)]


def row_gradients(partials: Tensor, needs: set[str]) -> dict[str, Tensor]:
    """Return the gradients that `needs` names among PARTIALS_INPUTS, from the scaled partials [B, 1 + 2K]."""
    gradients = {}
    if "scale" in needs:
        gradients["scale"] = partials[:, 0].sum()
    labels = partials.shape[1] // 2
    if "score" in needs:
        gradients["score"] = partials[:, 1 : 1 + labels]
    if "target_margin" in needs:
        gradients["target_margin"] = partials[:, 1 + labels :]
    return gradients


def named_gradients(
    saved: Saved, d_x: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None, scaled_partials: Tensor | None
) -> Gradients:
    """Return a head's gradients under their inputs' names."""
    gradients = {"x": d_x, "weight": d_weight, "bias": d_bias}
    if scaled_partials is not None and not saved.needs.isdisjoint(PARTIALS_INPUTS):
        gradients |= row_gradients(scaled_partials, saved.needs)
    return gradients
