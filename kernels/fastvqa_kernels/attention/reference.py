"""Attention over an image's regions in plain PyTorch. There are B questions about U images of up to K regions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import noise
from .._core.arguments import assert_in_range
from .arguments import AttentionArgs, ProjectedArgs


def region_attention(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> Tensor:
    """Return each question's weighted mean [B, D] of its image's values [U, K, D], for keys [U, K, H]."""
    images, regions, hidden = keys.shape
    assert_in_range("image", args.image, images)
    assert_in_range("count", args.counts - 1, regions)
    joint = keys[args.image].relu() * query[:, None]  # [B, K, H]
    if args.seed is not None:
        is_kept = noise.keep_mask(args.seed, query.shape[0] * regions, hidden, args.dropout)
        joint = joint * is_kept.view(joint.shape)
    logits = joint.sum(2, dtype=torch.promote_types(joint.dtype, torch.float32)) / (1 - args.dropout)
    is_padding = torch.arange(regions, device=keys.device) >= args.counts[args.image, None]
    weights = logits.masked_fill(is_padding, -torch.inf).softmax(1)
    return (weights[:, :, None] * values[args.image]).sum(1).to(values.dtype)


def standardised(values: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """Return values·scale + shift, or the values themselves if there is no scale and shift."""
    if scale is None or shift is None:
        return values
    return torch.addcmul(shift, values, scale)


def projected_attention(values: Tensor, query: Tensor, args: ProjectedArgs) -> Tensor:
    """Standardise the values, make the keys from them with a linear layer, and attend. All of it is in float32."""
    values = standardised(values, args.scale, args.shift).float()
    bias = None if args.bias is None else args.bias.float()
    keys = F.linear(values, args.weight.float(), bias)
    return region_attention(keys, values, query * args.active, args.attention)
