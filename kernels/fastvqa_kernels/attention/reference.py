"""Region attention in plain PyTorch. On a GPU, torch.compile fuses it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def region_attention(
    keys: Tensor, values: Tensor, query: Tensor, count: Tensor, image: Tensor, dropout: float
) -> Tensor:
    logits = F.dropout(keys[image].relu() * query[:, None], dropout).sum(2)
    padding = torch.arange(keys.shape[1], device=keys.device) >= count[image, None]
    weights = logits.masked_fill(padding, -torch.inf).softmax(1)
    return (weights[:, :, None] * values[image]).sum(1).to(values.dtype)
