"""Factorising a linear layer at a low rank, and the module that takes its place."""

import torch
from torch import Tensor, nn

from .._core.arguments import check_shape
from .._core.dtensors import fsdp_forward_method
from .._core.products import linear, to_full_precision
from .op import lowrank_cross_entropy, lowrank_predict, lowrank_softmax


def _check_rank(rank: int, max_rank: int) -> None:
    if not 1 <= rank <= max_rank:
        raise ValueError(f"rank must be from 1 to {max_rank}, got {rank}")


@torch.no_grad()
def lowrank_factor(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Factorise a linear layer's weight by truncated SVD, so that u @ v ≈ weight.T.

    Args:
        weight: The weight, [C, M].
        rank: The rank R, from 1 to min(C, M).

    Returns:
        u [M, R] and v [R, C], in the weight's dtype. For any lower rank r, take `u[:, :r]` and `v[:r]`.

    Raises:
        ValueError: If the weight is no matrix, or the rank is out of range.
    """
    check_shape("weight", weight, "C", "M")
    _check_rank(rank, min(weight.shape))
    (precise_weight,) = to_full_precision(weight)
    left, singular, right = torch.linalg.svd(precise_weight.T, full_matrices=False)
    root = singular[:rank].sqrt()  # shared evenly, which keeps both factors within half precision's range
    u = left[:, :rank] * root
    v = root[:, None] * right[:rank]
    return u.to(weight.dtype).contiguous(), v.to(weight.dtype).contiguous()


class LowRankHead(nn.Module):
    """A linear layer of rank R, which has R·(M + C) weights in the place of M·C.

    Calling it gives the logits z @ u @ v + bias. `softmax`, `predict` and `cross_entropy` are the fused forms.

    Args:
        in_features: The width M of the input.
        num_classes: The number of classes, C.
        rank: The rank R, from 1 to min(M, C).
        bias: Whether the layer has a bias.

    Attributes:
        u: The first factor, [M, R].
        v: The second factor, [R, C].
        bias: The bias, [C], or None.

    Raises:
        ValueError: If the rank is out of range.
    """

    def __init__(self, in_features: int, num_classes: int, rank: int, *, bias: bool = True) -> None:
        super().__init__()
        _check_rank(rank, min(in_features, num_classes))
        self.u = nn.Parameter(torch.randn(in_features, rank) / in_features**0.5)
        self.v = nn.Parameter(torch.randn(rank, num_classes) / (3 * rank) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(num_classes)) if bias else None

    @classmethod
    def from_factors(cls, u: Tensor, v: Tensor, bias: Tensor | None = None) -> "LowRankHead":
        """Make a head that holds copies of these factors.

        Args:
            u: The first factor, [M, R].
            v: The second factor, [R, C].
            bias: The bias, [C].

        Returns:
            The head, with the factors' dtype and device.
        """
        check_shape("u", u, "M", "R")
        in_features, rank = u.shape
        check_shape("v", v, rank, "C")
        classes = v.shape[1]
        check_shape("bias", bias, classes)
        with torch.device("meta"):  # its initial weights are replaced at once, so none are drawn
            head = cls(in_features, classes, rank, bias=False)
        for name, value in (("u", u), ("v", v), ("bias", bias)):
            if value is not None:
                setattr(head, name, nn.Parameter(value.detach().clone(memory_format=torch.contiguous_format)))
        return head

    @classmethod
    def from_linear(cls, linear: nn.Linear, rank: int) -> "LowRankHead":
        """Make a head that approximates a linear layer, by `lowrank_factor`.

        Args:
            linear: The layer, which is not changed.
            rank: The rank R, from 1 to the smaller of the layer's two sizes.

        Returns:
            The head, with a copy of the layer's bias.
        """
        u, v = lowrank_factor(linear.weight, rank)
        return cls.from_factors(u, v, linear.bias)

    def align(self) -> "LowRankHead":
        """Lay `v` out class by class, as `channels_last` does for images. Shapes and values stay as they are.

        At a rank that is a multiple of 8, the GPU kernels then read `v` in place and make no aligned copy of it.

        Returns:
            This head.
        """
        self.v.data = self.v.data.T.contiguous().T
        return self

    def forward(self, z: Tensor) -> Tensor:
        """Compute the logits.

        Args:
            z: The features, [..., M].

        Returns:
            The logits, [..., C].
        """
        return linear(linear(z, self.u.T), self.v.T, self.bias)

    @fsdp_forward_method
    def softmax(self, z: Tensor) -> Tensor:
        """Compute the probabilities with `lowrank_softmax`.

        Args:
            z: The features, [B, M].

        Returns:
            The probabilities, [B, C].
        """
        return lowrank_softmax(z, self.u, self.v, self.bias)

    @fsdp_forward_method
    def predict(self, z: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """Find each row's likeliest classes with `lowrank_predict`. There is no gradient.

        Args:
            z: The features, [B, M].
            k: How many classes to give, from 1 to C.

        Returns:
            The probabilities in falling order, and their classes, each [B, k].
        """
        return lowrank_predict(z, self.u, self.v, self.bias, k=k)

    @fsdp_forward_method
    def cross_entropy(
        self,
        z: Tensor,
        target: Tensor,
        score: Tensor | None = None,
        *,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        """Compute the loss with `lowrank_cross_entropy`, which says more of these arguments.

        Args:
            z: The features, [..., M].
            target: Integer labels, [...] or [..., K], or class probabilities, [..., C].
            score: What each label counts for, shaped like `target`.
            label_smoothing: The fraction of each label's score that is spread over all classes.
            reduction: "mean", "sum" or "none".

        Returns:
            The loss: 0-d, or [...] with `reduction="none"`.
        """
        return lowrank_cross_entropy(
            z, self.u, self.v, target, score, bias=self.bias, label_smoothing=label_smoothing, reduction=reduction
        )

    def extra_repr(self) -> str:
        """Return the sizes, for printing the module."""
        return f"{self.u.shape[0]}, {self.v.shape[1]}, rank={self.u.shape[1]}"
