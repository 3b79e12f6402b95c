"""ArcFace and CosFace as a module that holds the classes' weights."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from .._core.arguments import as_index
from .._core.dtensors import fsdp_forward_method, full_parameter, full_parameter_for_head, full_tensor, is_dtensor
from ..cross_entropy.reference import unit_rows
from .arguments import check_kind, check_radians
from .op import angular_margin_cross_entropy


def _is_by_class(margin: float | Tensor, classes: int) -> TypeGuard[Tensor]:
    """Return whether the margin has a value for each class, and not a single one. Any other shape is refused."""
    if not isinstance(margin, Tensor) or margin.numel() == 1:
        return False
    if margin.shape != (classes,):
        raise ValueError(f"margin must be one value or have shape [{classes}], got {list(margin.shape)}")
    return True


class AngularMarginLoss(nn.Module):
    """The ArcFace loss or, with `kind="cos"`, CosFace.

    A logit is s·cos θ, for the angle θ between the features and a class's weight. At a label, "arc" makes it
    s·cos(θ + m), and "cos" makes it s·(cos θ − m).

    Args:
        in_features: The width M of the features.
        num_classes: The number of classes, C.
        margin: The margin m, in radians: one value, or a tensor with one for each class, [C]. To learn it, pass an
            `nn.Parameter`.
        scale: The scale s. It may be an `nn.Parameter` too.
        kind: "arc" or "cos".
        sub_centers: How many rows of the weight each class has. The nearest gives its cosine.

    Attributes:
        weight: The classes' weights, [C·sub_centers, M], which must be given to the optimiser.

    Raises:
        ValueError: If `kind` or `sub_centers` is invalid, or the margin has the wrong shape or is beyond ±π.
    """

    margin: float | Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        margin: float | Tensor = 0.5,
        scale: float | Tensor = 64.0,
        kind: str = "arc",
        sub_centers: int = 1,
    ) -> None:
        super().__init__()
        check_kind(kind, sub_centers)
        check_radians("margin", margin)
        if _is_by_class(margin, num_classes) and not isinstance(margin, nn.Parameter):
            self.register_buffer("margin", margin)  # so that it moves and is saved with the module
        else:
            self.margin = margin
        self.scale = scale
        self.kind = kind
        self.sub_centers = sub_centers
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(num_classes * sub_centers, in_features)))

    def forward(self, x: Tensor, target: Tensor, score: Tensor | None = None, *, reduction: str = "mean") -> Tensor:
        """Compute the loss with `angular_margin_cross_entropy`, which says more of these arguments.

        Args:
            x: The features, [..., M].
            target: Integer labels, [...] or [..., K], or class probabilities, [..., C].
            score: What each label counts for, shaped like `target`.
            reduction: "mean", "sum" or "none".

        Returns:
            The loss: 0-d, or [...] with `reduction="none"`.
        """
        return angular_margin_cross_entropy(
            x,
            self.weight,
            target,
            score,
            target_margin=self._target_margin(x, target),
            scale=self.scale,
            kind=self.kind,
            sub_centers=self.sub_centers,
            reduction=reduction,
        )

    def _target_margin(self, x: Tensor, target: Tensor) -> float | Tensor:
        """Return the one margin, or that of each label's class."""
        classes = self.weight.shape[0] // self.sub_centers
        if not _is_by_class(self.margin, classes):
            return self.margin
        by_class = full_parameter_for_head(self.margin, x, self.weight)
        if target.is_floating_point():
            return by_class.expand(*x.shape[:-1], classes)
        # The loss ignores the margin where there is no label, and itself refuses a label that is out of range.
        label = as_index("target", full_tensor(target)).clamp(0, classes - 1)
        return by_class[label]

    @fsdp_forward_method
    def logits(self, x: Tensor) -> Tensor:
        """Compute the scaled cosines without any margin, for prediction. A sharded weight is gathered whole.

        Args:
            x: The features, [..., M].

        Returns:
            The logits, [..., C].

        Raises:
            TypeError: If x is a DTensor.
        """
        if is_dtensor(x):
            raise TypeError("logits takes a tensor: pass x.to_local() for this process's rows, or x.full_tensor()")
        cosine = nn.functional.linear(unit_rows(x), unit_rows(full_parameter(self.weight)))
        nearest = cosine.unflatten(-1, (-1, self.sub_centers)).amax(-1)
        return full_parameter(self.scale) * nearest

    def extra_repr(self) -> str:
        """Return the sizes and options, for printing the module."""
        classes = self.weight.shape[0] // self.sub_centers
        margin = "by class" if _is_by_class(self.margin, classes) else self.margin
        options = f"margin={margin}, scale={self.scale}, kind={self.kind!r}, sub_centers={self.sub_centers}"
        return f"{self.weight.shape[1]}, {classes}, {options}"
