"""Each operator as a PyTorch user would write it for speed. The benchmarks also run these under torch.compile."""

import torch
import torch.nn.functional as F
from torch import Tensor


def margin_logits(cosine: Tensor, margin: Tensor, scale: float = 16.0) -> Tensor:
    sine, cos_m, sin_m = (1 - cosine * cosine).clamp(min=1e-12).sqrt(), margin.cos(), margin.sin()
    return scale * torch.where(cosine > -cos_m, cosine * cos_m - sine * sin_m, cosine - margin * sin_m)


def soft_cross_entropy(logits: Tensor, target: Tensor, score: Tensor) -> Tensor:
    """Per row. Gathering the labels is faster than F.cross_entropy on dense targets."""
    return -(logits.log_softmax(1).gather(1, target.clamp(min=0)) * score).sum(1)


def margin_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor, table: Tensor, group: Tensor) -> Tensor:
    cosine = F.linear(F.normalize(x), F.normalize(weight))
    margin = table[group] + 0.1 * torch.randn(cosine.shape, device=x.device)
    return soft_cross_entropy(margin_logits(cosine.float(), margin), target, score).mean()


def arcface(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    cosine, column = F.linear(F.normalize(x), F.normalize(weight)).float(), target[:, None]
    shifted = margin_logits(cosine.gather(1, column), cosine.new_full((), 0.5), 1.0)
    return F.cross_entropy(64 * cosine.scatter(1, column, shifted), target)


def linear_loss(x: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(F.linear(x, weight), target, reduction=reduction)


def binary_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor) -> Tensor:
    """Summed over the classes. Gathering the labels spares a dense target."""
    logits = F.linear(x, weight).float()
    return (F.softplus(logits).sum(1) - (logits.gather(1, target.clamp(min=0)) * score).sum(1)).mean()


def dense_binary_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor) -> Tensor:
    logits = F.linear(x, weight).float()
    aim = torch.zeros_like(logits).scatter_add_(1, target.clamp(min=0), score)
    return F.binary_cross_entropy_with_logits(logits, aim, reduction="sum") / len(x)


def lowrank_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, z @ u, v).softmax(1)


def ensemble_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias[:, None], z @ u, v).softmax(2).mean(0)


def lowrank_predict(z: Tensor, u: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    probability, index = ensemble_softmax(z, u, v, bias).max(1)
    return probability, index


def lowrank_loss(z: Tensor, u: Tensor, v: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(torch.addmm(bias, z @ u, v), target)


def chi2_weights(losses: Tensor, radius: float, most_gain: float = 1e30) -> Tensor:
    """The batched sort-based solver. With most_gain = 1 it is the projection."""
    n, x = losses.shape[1], losses - losses.amax(1, keepdim=True)
    falling = x.sort(descending=True).values
    k = torch.arange(1, n + 1, device=x.device)
    mean = falling.cumsum(1) / k
    spread = (falling.square().cumsum(1) - k * mean.square()).clamp(min=1e-30)
    gain = (((1 + radius) / n - 1 / k).clamp(min=0) / spread).sqrt().clamp(max=most_gain)
    last = (1 / k + gain * (falling - mean) > 0).sum(1, keepdim=True) - 1
    return (1 / (last + 1) + gain.gather(1, last) * (x - mean.gather(1, last))).clamp(min=0)


def chi2_loss(losses: Tensor, radius: float) -> Tensor:
    return (chi2_weights(losses.detach(), radius) * losses).sum(1)
