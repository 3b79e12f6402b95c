"""The bias head in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import assert_in_range
from .._core.labels import NO_LABEL, assert_target
from .._core.products import to_full_precision
from .arguments import RULED_OUT, BiasHeadArgs


def distributions(logits: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and the tempered probabilities among the possible classes."""
    assert_in_range("group", args.group, len(args.possible))
    tempered = torch.where(args.possible[args.group], logits, RULED_OUT) / args.temperature
    return logits.log_softmax(1), tempered.softmax(1)


def at_labels(log_p: Tensor, tempered: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor]:
    assert_target(args.target, log_p.shape[1])
    labelled, label = args.target != NO_LABEL, args.target.clamp_min(0)
    score = torch.where(labelled, args.score, 0)
    losses = -(score * torch.where(score != 0, log_p.gather(1, label), 0)).sum(1)
    return losses, torch.where(labelled, 1 - tempered.gather(1, label), 0)


def losses_and_margins(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor]:
    x, weight = to_full_precision(x, args.weight)
    logits = F.linear(x, weight).to(x.dtype)
    return at_labels(*distributions(logits if args.bias is None else logits + args.bias, args), args)
