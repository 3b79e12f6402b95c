"""Region attention in plain PyTorch."""

import torch
from torch import Tensor

from .._core import noise
from .._core.arguments import assert_in_range
from .arguments import AttentionArgs


def region_attention(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> Tensor:
    images, regions, hidden = keys.shape
    assert_in_range("image", args.image, images)
    assert_in_range("count", args.counts - 1, regions)
    joint = keys[args.image].relu() * query[:, None]
    if args.seed is not None:
        bits, _ = noise.random_bits(args.seed, query.shape[0] * regions, hidden)
        joint = joint * (bits >= int(args.dropout * 2**32)).view(joint.shape)
    logits = joint.sum(2, dtype=torch.promote_types(joint.dtype, torch.float32)) / (1 - args.dropout)
    padding = torch.arange(regions, device=keys.device) >= args.counts[args.image, None]
    weights = logits.masked_fill(padding, -torch.inf).softmax(1)
    return (weights[:, :, None] * values[args.image]).sum(1).to(values.dtype)
