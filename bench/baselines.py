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


def kl_loss(losses: Tensor, temperature: float) -> Tensor:
    return ((losses / temperature).softmax(-1) * losses).sum(-1)


def arcface_logits(cosine: Tensor, target: Tensor) -> Tensor:
    """Only the labels' cosines are turned."""
    column = target[:, None]
    return 64 * cosine.scatter(1, column, torch.cos(cosine.gather(1, column).acos() + 0.5))


def cosface_logits(cosine: Tensor, target: Tensor) -> Tensor:
    column = target[:, None]
    return 64 * cosine.scatter(1, column, cosine.gather(1, column) - 0.35)


def class_margin_logits(cosine: Tensor, margin: Tensor) -> Tensor:
    """A cosine margin at every class, as in AdaVQA."""
    return 16 * (cosine - margin)


def supcon_loss(x: Tensor, label: Tensor) -> Tensor:
    unit = F.normalize(x)
    cosine = unit @ unit.T
    same = label[:, None] == label
    return (cosine.exp() * ~same).sum().log() - (cosine * same).sum() / same.sum()


def bias_head_loss(
    x: Tensor, weight: Tensor, bias: Tensor, target: Tensor, score: Tensor, possible: Tensor, group: Tensor
) -> tuple[Tensor, Tensor]:
    logits = F.linear(x, weight, bias)
    losses = -(logits.log_softmax(1).gather(1, target) * score).sum(1)
    tempered = (torch.where(possible[group], logits, -1000) / 0.2).softmax(1)
    return losses, 1 - tempered.gather(1, target)


def last_state(words: Tensor, embedding: Tensor, gru: torch.nn.GRU) -> Tensor:
    states, _ = gru(F.embedding(words, embedding))
    return states[torch.arange(len(words)), (words > 0).sum(1) - 1]


def region_attention(keys: Tensor, values: Tensor, query: Tensor, count: Tensor) -> Tensor:
    """With one image for each question, and no dropout."""
    logits = torch.bmm(keys.relu(), query[:, :, None])[:, :, 0]
    padding = torch.arange(keys.shape[1]) >= count[:, None]
    return torch.bmm(logits.masked_fill(padding, -torch.inf).softmax(1)[:, None], values)[:, 0]


def projected_attention(
    values: Tensor, weight: Tensor, bias: Tensor, query: Tensor, gain: Tensor, count: Tensor
) -> Tensor:
    return region_attention(F.linear(values, weight, bias), values, query.relu() * gain, count)


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    query, key, value = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
