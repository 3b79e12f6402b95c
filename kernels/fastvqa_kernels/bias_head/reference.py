"""RMLVQA's bias head in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import assert_in_range
from .._core.labels import NO_LABEL, assert_target
from .._core.products import to_full_precision
from .arguments import RULED_OUT, BiasHeadArgs


def losses_and_margins(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy [B], and each label's instance margin [B, K].

    The margin is 1 less the label's "tempered" probability: the softmax of logits / temperature, among the classes
    that are possible in the row's group.
    """
    x, weight = to_full_precision(x, args.weight)
    logits = F.linear(x, weight).to(x.dtype)
    if args.bias is not None:
        logits = logits + args.bias

    assert_in_range("group", args.group, len(args.possible))
    tempered_logits = torch.where(args.possible[args.group], logits, RULED_OUT) / args.temperature
    log_probability = logits.log_softmax(1)
    tempered = tempered_logits.softmax(1)

    assert_target(args.target, logits.shape[1])
    is_labelled = args.target != NO_LABEL
    label = args.target.clamp_min(0)
    score = torch.where(is_labelled, args.score, 0)
    at_labels = torch.where(score != 0, log_probability.gather(1, label), 0)  # a score of 0 silences even −inf
    losses = -(score * at_labels).sum(1)
    margins = torch.where(is_labelled, 1 - tempered.gather(1, label), 0)
    return losses, margins
