"""ArcFace and CosFace as a module that holds the classes' weights."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from .._core.arguments import as_index
from .._core.dtensors import fsdp_forward_method, full_parameter, full_parameter_for_head, full_tensor, is_dtensor
from . import reference
from .arguments import check_kind, check_radians
from .op import angular_margin_cross_entropy


def _is_by_class(margin: float | Tensor, classes: int) -> TypeGuard[Tensor]:
    """Whether the margin has a value for each class. It raises unless that holds or there is only one."""
    if not isinstance(margin, Tensor) or margin.numel() == 1:
        return False
    if margin.shape != (classes,):
        raise ValueError(f"margin must be one value or have shape [{classes}], got {list(margin.shape)}")
    return True


class AngularMarginLoss(nn.Module):
    """ArcFace, with the margin in radians, or with kind="cos" CosFace.

    Its `weight` [C·sub_centers, M] must be given to the optimiser. `margin` is one value, or a tensor with one for each
    class. It may be a parameter, and so may `scale`.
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
        """Return the loss of features x [..., M], against labels or class probabilities."""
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
        return by_class[as_index("target", full_tensor(target)).clamp(0, classes - 1)]

    @fsdp_forward_method
    def logits(self, x: Tensor) -> Tensor:
        """Scaled cosines without the margin, [..., C], for prediction."""
        if is_dtensor(x):
            raise TypeError("logits takes a tensor: pass x.to_local() for this process's rows, or x.full_tensor()")
        cosine = nn.functional.linear(reference.unit_rows(x), reference.unit_rows(full_parameter(self.weight)))
        return full_parameter(self.scale) * cosine.unflatten(-1, (-1, self.sub_centers)).amax(-1)

    def extra_repr(self) -> str:
        sizes = f"{self.weight.shape[1]}, {self.weight.shape[0] // self.sub_centers}"
        margin = "by class" if _is_by_class(self.margin, self.weight.shape[0] // self.sub_centers) else self.margin
        return f"{sizes}, margin={margin}, scale={self.scale}, kind={self.kind!r}, sub_centers={self.sub_centers}"
