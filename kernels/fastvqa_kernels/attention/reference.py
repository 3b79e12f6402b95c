"""Region attention in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import noise
from .._core.arguments import assert_in_range
from .arguments import AttentionArgs, ProjectedArgs


def region_attention(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> Tensor:
    images, regions, hidden = keys.shape
    assert_in_range("image", args.image, images)
    assert_in_range("count", args.counts - 1, regions)
    joint = keys[args.image].relu() * query[:, None]
    if args.seed is not None:
        joint = joint * noise.keep_mask(args.seed, query.shape[0] * regions, hidden, args.dropout).view(joint.shape)
    logits = joint.sum(2, dtype=torch.promote_types(joint.dtype, torch.float32)) / (1 - args.dropout)
    padding = torch.arange(regions, device=keys.device) >= args.counts[args.image, None]
    weights = logits.masked_fill(padding, -torch.inf).softmax(1)
    return (weights[:, :, None] * values[args.image]).sum(1).to(values.dtype)


def standardised(values: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    return values if scale is None or shift is None else torch.addcmul(shift, values, scale)


def projected_attention(values: Tensor, query: Tensor, args: ProjectedArgs) -> Tensor:
    values = standardised(values, args.scale, args.shift).float()
    keys = F.linear(values, args.weight.float(), None if args.bias is None else args.bias.float())
    return region_attention(keys, values, query * args.active, args.attention)
