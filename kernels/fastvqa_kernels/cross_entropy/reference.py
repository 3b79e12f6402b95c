"""Cross-entropy with sparse soft labels, in plain PyTorch."""

import torch
from torch import Tensor

from .._core.labels import NO_LABEL, assert_target, weighted
from .._core.products import wide


def cross_entropy(logits: Tensor, target: Tensor, score: Tensor, smoothing: float = 0.0) -> Tensor:
    assert_target(target, logits.shape[1])
    log_p = logits.log_softmax(1)
    nll = -log_p.gather(1, target.masked_fill(target == NO_LABEL, 0))
    if smoothing > 0:
        nll = (1 - smoothing) * nll - smoothing * log_p.mean(1, keepdim=True)
    return weighted(nll.masked_fill(target == NO_LABEL, 0), score.to(nll.dtype))


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, score: Tensor, smoothing: float
) -> Tensor:
    x, weight = wide(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        logits = x @ weight.T
    return cross_entropy(logits if bias is None else logits + bias, target, score, smoothing)
