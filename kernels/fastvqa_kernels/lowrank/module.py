"""Factorising a layer, and the module that replaces it."""

import torch
from torch import Tensor, nn

from .._core.arguments import check_shape
from .._core.dtensors import fsdp_forward_method
from .._core.products import linear, to_full_precision
from .op import lowrank_cross_entropy, lowrank_predict, lowrank_softmax


def _check_rank(rank: int, most: int) -> None:
    if not 1 <= rank <= most:
        raise ValueError(f"rank must be from 1 to {most}, got {rank}")


@torch.no_grad()
def lowrank_factor(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """u [M, R] and v [R, C] with u @ v ≈ weight.T, by truncated SVD. Their leading ranks serve any lower rank."""
    check_shape("weight", weight, "C", "M")
    _check_rank(rank, min(weight.shape))
    left, singular, right = torch.linalg.svd(to_full_precision(weight)[0].T, full_matrices=False)
    root = singular[:rank].sqrt()  # shared evenly, which keeps both factors within half precision's range
    u, v = left[:, :rank] * root, root[:, None] * right[:rank]
    return u.to(weight.dtype).contiguous(), v.to(weight.dtype).contiguous()


class LowRankHead(nn.Module):
    """A linear layer with R·(M + C) weights. Calling it gives logits; its methods are the fused forms."""

    def __init__(self, in_features: int, num_classes: int, rank: int, *, bias: bool = True) -> None:
        super().__init__()
        _check_rank(rank, min(in_features, num_classes))
        self.u = nn.Parameter(torch.randn(in_features, rank) / in_features**0.5)
        self.v = nn.Parameter(torch.randn(rank, num_classes) / (3 * rank) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(num_classes)) if bias else None

    @classmethod
    def from_factors(cls, u: Tensor, v: Tensor, bias: Tensor | None = None) -> "LowRankHead":
        """A head that holds copies of these."""
        check_shape("u", u, "M", "R")
        check_shape("v", v, u.shape[1], "C")
        check_shape("bias", bias, v.shape[1])
        with torch.device("meta"):
            head = cls(u.shape[0], v.shape[1], u.shape[1], bias=False)
        for name, value in (("u", u), ("v", v), ("bias", bias)):
            if value is not None:
                setattr(head, name, nn.Parameter(value.detach().clone(memory_format=torch.contiguous_format)))
        return head

    @classmethod
    def from_linear(cls, linear: nn.Linear, rank: int) -> "LowRankHead":
        return cls.from_factors(*lowrank_factor(linear.weight, rank), linear.bias)

    def align(self) -> "LowRankHead":
        """Lays `v` out class by class, as `channels_last` does for pictures. Shapes and values stay as they are.

        At a rank that is a multiple of 8, the GPU kernels then read `v` in place and make no aligned copy of it.
        """
        self.v.data = self.v.data.T.contiguous().T
        return self

    def forward(self, z: Tensor) -> Tensor:
        return linear(linear(z, self.u.T), self.v.T, self.bias)

    @fsdp_forward_method
    def softmax(self, z: Tensor) -> Tensor:
        return lowrank_softmax(z, self.u, self.v, self.bias)

    @fsdp_forward_method
    def predict(self, z: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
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
        return lowrank_cross_entropy(
            z, self.u, self.v, target, score, bias=self.bias, label_smoothing=label_smoothing, reduction=reduction
        )

    def extra_repr(self) -> str:
        return f"{self.u.shape[0]}, {self.v.shape[1]}, rank={self.u.shape[1]}"
