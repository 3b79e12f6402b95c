"""What a row kernel needs to turn the head's product into a loss, and what it gives back."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.labels import NO_LABEL

MAX_MARGIN = 3.1416  # π, rounded up. A larger margin can only be in degrees.
MARGIN_KINDS = ("arc", "cos")  # the kinds of loss that have margins


def is_transposed(weight: Tensor) -> bool:
    """Such a weight gets its gradient in the same layout, which spares autograd a copy."""
    row_stride, column_stride = weight.stride()
    return row_stride == 1 and column_stride != 1


class LossArgs(NamedTuple):
    """Tensors are contiguous. A `fixed_` number stands in where its tensor is None, which spares a GPU a launch."""

    target: Tensor  # [B, K]
    score: Tensor | None  # [B, K]; None means 1
    reduction: str
    backend: str
    kind: str = "softmax"  # or "binary", or a margin: "arc" or "cos"
    ignore_index: int = NO_LABEL
    bias: Tensor | None = None  # [C], for "softmax" and "binary"
    class_weight: Tensor | None = None  # [C]: for "softmax" each class's weight, and for "binary" its positives'

    # For "softmax"
    weighted_mean: bool = False  # whether a row counts in the mean for its label's class weight, or for 1
    smoothing: float = 0.0
    softcap: float = 0.0  # 0 means none
    z_loss: float = 0.0

    # For the margins
    sub_centers: int = 1  # class c has the product's columns c·sub_centers and following
    class_margin: Tensor | None = None  # [G, C]
    fixed_class_margin: float = 0.0
    group: Tensor | None = None  # [B]
    seed: Tensor | None = None  # 0-d
    noise_std: float = 0.0
    target_margin: Tensor | None = None  # [B, K]
    fixed_target_margin: float = 0.0
    blend: Tensor | None = None  # 0-d
    fixed_blend: float = 0.0
    scale: Tensor | None = None  # 0-d
    fixed_scale: float = 1.0


class RowResults(NamedTuple):
    losses: Tensor  # [B]
    counts: Tensor  # [B]: what each row adds to the mean's divisor
    partials: Tensor  # [B, 1 + 2K]: the row's loss differentiated by the scale, its K scores and its K target margins

    @staticmethod
    def empty(target: Tensor) -> "RowResults":
        rows, width = target.shape
        return RowResults(
            target.new_empty(rows, dtype=torch.float32),
            target.new_empty(rows, dtype=torch.float32),
            target.new_empty(rows, 1 + 2 * width, dtype=torch.float32),
        )


class Needs(NamedTuple):
    """Which gradients are asked for."""

    x: bool
    weight: bool
    bias: bool
    partials: bool  # of the scale, the scores or the target margins


class ScaledRows(NamedTuple):
    """Rows times the gradient of their loss. Each is None where no gradient needs it."""

    x: Tensor | None  # [B, M]
    ones: Tensor | None  # [1, B], in x's dtype
    partials: Tensor | None  # [B, 1 + 2K]


def row_gradients(partials: Tensor, needs: set[str]) -> dict[str, Tensor]:
    """Return the gradients that `needs` names among those that the scaled partials [B, 1 + 2K] hold."""
    gradients = {}
    if "scale" in needs:
        gradients["scale"] = partials[:, 0].sum()
    if "score" in needs:
        gradients["score"] = partials[:, 1 : 1 + partials.shape[1] // 2]
    if "target_margin" in needs:
        gradients["target_margin"] = partials[:, 1 + partials.shape[1] // 2 :]
    return gradients
