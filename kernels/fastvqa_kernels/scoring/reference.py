"""The passes over logits [B, C] in plain PyTorch."""

import torch
from torch import Tensor


def row_max(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest logit [B], and the first class that has it [B]."""
    best = logits.max(1)
    return best.values, best.indices


def log_odds(logits: Tensor, classes: Tensor, temperature: float | Tensor) -> Tensor:
    """Return log(p / (1 − p)) [B], where p is the probability of each row's class under softmax(logits / T)."""
    scaled = logits / temperature
    column = classes[:, None]
    all_others = scaled.scatter(1, column, -torch.inf).logsumexp(1)
    return scaled.gather(1, column)[:, 0] - all_others


def softmax_moments(logits: Tensor, temperature: float | Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean [B] and the variance [B] of logits − max(logits), under softmax(logits / T)."""
    gaps = logits - logits.amax(1, keepdim=True)
    p = (gaps / temperature).softmax(1)
    gaps = gaps.masked_fill(p == 0, 0)  # 0 · ∞ would be NaN
    weighted = p * gaps
    mean = weighted.sum(1)
    return mean, (weighted * gaps).sum(1) - mean.square()


def mixed_log_softmax(
    first: Tensor,
    second: Tensor,
    weight: float | Tensor,
    second_temperature: float | Tensor,
    temperature: float | Tensor,
) -> Tensor:
    """Return log softmax(log(mixture) / T) [B, C], for a mixture of the softmaxes of two heads' unit rows."""
    first_p = _unit_softmax(first, 1.0)
    second_p = _unit_softmax(second, second_temperature)
    mixture = weight * first_p + (1 - weight) * second_p
    log_mixture = mixture.clamp_min(torch.finfo(mixture.dtype).tiny).log()
    return (log_mixture / temperature).log_softmax(1)


def _unit_softmax(logits: Tensor, temperature: float | Tensor) -> Tensor:
    """Scale each row to length 1, unless it is zero, and return its softmax at this temperature."""
    norm = torch.linalg.vector_norm(logits, dim=1, keepdim=True)
    return (logits / (torch.where(norm == 0, 1, norm) * temperature)).softmax(1)
