"""Each operator as a PyTorch user would write it for speed. The benchmarks also run these under torch.compile."""

import torch
import torch.nn.functional as F
from torch import Tensor


def margin_logits(cosine: Tensor, margin: Tensor, scale: float = 16.0) -> Tensor:
    """Return `scale * cos(angle + margin)`, which is continued linearly where the sum passes π."""
    sine = (1 - cosine * cosine).clamp(min=1e-12).sqrt()
    cos_m = margin.cos()
    sin_m = margin.sin()
    return scale * torch.where(cosine > -cos_m, cosine * cos_m - sine * sin_m, cosine - margin * sin_m)


def soft_cross_entropy(logits: Tensor, target: Tensor, score: Tensor) -> Tensor:
    """Return each row's cross-entropy. Gathering the labels is faster than F.cross_entropy on dense targets."""
    return -(logits.log_softmax(1).gather(1, target.clamp(min=0)) * score).sum(1)


def margin_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor, table: Tensor, group: Tensor) -> Tensor:
    """Return RMLVQA's mean loss, with noisy margins from the row of `table` that `group` picks."""
    cosine = F.linear(F.normalize(x), F.normalize(weight))
    margin = table[group] + 0.1 * torch.randn(cosine.shape, device=x.device)
    return soft_cross_entropy(margin_logits(cosine.float(), margin), target, score).mean()


def arcface(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Return the mean ArcFace loss, with a margin of 0.5 and a scale of 64."""
    cosine = F.linear(F.normalize(x), F.normalize(weight)).float()
    column = target[:, None]
    shifted = margin_logits(cosine.gather(1, column), cosine.new_full((), 0.5), 1.0)
    return F.cross_entropy(64 * cosine.scatter(1, column, shifted), target)


def linear_loss(x: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """Return the cross-entropy of a linear layer's logits."""
    return F.cross_entropy(F.linear(x, weight), target, reduction=reduction)


def binary_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor) -> Tensor:
    """Return the binary cross-entropy, summed over the classes. Gathering the labels spares a dense target."""
    logits = F.linear(x, weight).float()
    return (F.softplus(logits).sum(1) - (logits.gather(1, target.clamp(min=0)) * score).sum(1)).mean()


def dense_binary_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor) -> Tensor:
    """Return the same loss as `binary_loss`, through a dense target and PyTorch's own function."""
    logits = F.linear(x, weight).float()
    dense_target = torch.zeros_like(logits).scatter_add_(1, target.clamp(min=0), score)
    return F.binary_cross_entropy_with_logits(logits, dense_target, reduction="sum") / len(x)


def lowrank_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Return the probabilities of a head whose weight is factorised as `u @ v`."""
    return torch.addmm(bias, z @ u, v).softmax(1)


def ensemble_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Return the mean probabilities of several low-rank heads, which are stacked along the first dimension."""
    return torch.baddbmm(bias[:, None], z @ u, v).softmax(2).mean(0)


def lowrank_predict(z: Tensor, u: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the highest probability of `ensemble_softmax` in each row, and its class."""
    probability, index = ensemble_softmax(z, u, v, bias).max(1)
    return probability, index


def lowrank_loss(z: Tensor, u: Tensor, v: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    """Return the mean cross-entropy of a low-rank head."""
    return F.cross_entropy(torch.addmm(bias, z @ u, v), target)


def chi2_weights(losses: Tensor, radius: float, most_gain: float = 1e30) -> Tensor:
    """Return each row's worst-case weights within a χ² ball, by sorting. With `most_gain=1` it is the projection."""
    n = losses.shape[1]
    x = losses - losses.amax(1, keepdim=True)
    descending = x.sort(descending=True).values
    k = torch.arange(1, n + 1, device=x.device)
    mean = descending.cumsum(1) / k
    spread = (descending.square().cumsum(1) - k * mean.square()).clamp(min=1e-30)
    gain = (((1 + radius) / n - 1 / k).clamp(min=0) / spread).sqrt().clamp(max=most_gain)
    last = (1 / k + gain * (descending - mean) > 0).sum(1, keepdim=True) - 1
    return (1 / (last + 1) + gain.gather(1, last) * (x - mean.gather(1, last))).clamp(min=0)


def chi2_loss(losses: Tensor, radius: float) -> Tensor:
    """Return each row's mean loss under its worst-case weights within a χ² ball."""
    return (chi2_weights(losses.detach(), radius) * losses).sum(1)


def kl_loss(losses: Tensor, temperature: float) -> Tensor:
    """Return each row's mean loss under the weights `softmax(losses / temperature)`."""
    return ((losses / temperature).softmax(-1) * losses).sum(-1)


def arcface_logits(cosine: Tensor, target: Tensor) -> Tensor:
    """Return logits with an angular margin at the labels alone."""
    column = target[:, None]
    return 64 * cosine.scatter(1, column, torch.cos(cosine.gather(1, column).acos() + 0.5))


def cosface_logits(cosine: Tensor, target: Tensor) -> Tensor:
    """Return logits with a cosine margin at the labels alone."""
    column = target[:, None]
    return 64 * cosine.scatter(1, column, cosine.gather(1, column) - 0.35)


def class_margin_logits(cosine: Tensor, margin: Tensor) -> Tensor:
    """Return logits with a cosine margin at every class, as in AdaVQA."""
    return 16 * (cosine - margin)


def supcon_loss(x: Tensor, label: Tensor) -> Tensor:
    """Return RMLVQA's supervised contrastive loss over all pairs of rows."""
    unit = F.normalize(x)
    cosine = unit @ unit.T
    same = label[:, None] == label
    return (cosine.exp() * ~same).sum().log() - (cosine * same).sum() / same.sum()


def bias_head_loss(
    x: Tensor, weight: Tensor, bias: Tensor, target: Tensor, score: Tensor, possible: Tensor, group: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's loss in RMLVQA's bias head, and the instance margins of its labels."""
    logits = F.linear(x, weight, bias)
    losses = -(logits.log_softmax(1).gather(1, target) * score).sum(1)
    tempered = (torch.where(possible[group], logits, -1000) / 0.2).softmax(1)
    return losses, 1 - tempered.gather(1, target)


def last_state(words: Tensor, embedding: Tensor, gru: torch.nn.GRU) -> Tensor:
    """Return the GRU's state at each question's last word. Token 0 is padding."""
    states, _ = gru(F.embedding(words, embedding))
    return states[torch.arange(len(words)), (words > 0).sum(1) - 1]


def region_attention(keys: Tensor, values: Tensor, query: Tensor, count: Tensor) -> Tensor:
    """Return the attention-weighted sum of `values`, with one image for each question and no dropout."""
    logits = torch.bmm(keys.relu(), query[:, :, None])[:, :, 0]
    padding = torch.arange(keys.shape[1]) >= count[:, None]
    return torch.bmm(logits.masked_fill(padding, -torch.inf).softmax(1)[:, None], values)[:, 0]


def projected_attention(
    values: Tensor, weight: Tensor, bias: Tensor, query: Tensor, gain: Tensor, count: Tensor
) -> Tensor:
    """Return `region_attention` with keys that are a linear projection of the values."""
    return region_attention(F.linear(values, weight, bias), values, query.relu() * gain, count)


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    """Return multi-head attention from packed queries, keys and values, [batch, tokens, 3 * width]."""
    query, key, value = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
