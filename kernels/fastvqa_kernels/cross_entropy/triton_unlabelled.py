"""The Triton back end of unlabelled.py: the softmax's sums over a shard's unlabelled classes, in chunks of classes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.labels import NO_LABEL
from .chunked import max_kept_rows
from .rows import MARGIN_KINDS, GradientBuffers, LossArgs
from .spans import Span, Sums
from .triton import row_length
from .triton_chunks import Head, fill_gradients, span_sums
from .triton_spans import merge


def new_kept(x: Tensor, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs) -> tuple[Tensor, Tensor]:
    """Allocate x @ weight.T, to keep for the backward pass, or an empty tensor if it is not wanted or is too large.

    The second tensor is always empty. Only the CPU back end uses it.
    """
    rows = 0
    if keep and x.shape[0] <= max_kept_rows(weight, dtype):
        rows = x.shape[0]
    return x.new_empty(rows, row_length(weight.shape[0]), dtype=dtype), x.new_empty(0)


def _head(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> Head:
    products = kept[0]
    return Head(
        x.to(span.dtype),
        weight,
        span,
        args._replace(ignore_index=NO_LABEL),  # which by now marks the missing labels
        normalises=args.kind in MARGIN_KINDS,
        kept=products if products.numel() else None,
    )


def forward(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> tuple[Sums, Tensor]:
    """Fill `kept`. Return the sums, and the derivative [B] of their total by the scale."""
    max_logit, total, logit_sum, total_by_scale = merge(span_sums(_head(x, weight, span, kept, args)))
    return Sums(max_logit, total, logit_sum), total_by_scale


def backward(
    x: Tensor,
    weight: Tensor,
    span: Span,
    kept: Sequence[Tensor],
    args: LossArgs,
    upstream: Tensor,
    out: GradientBuffers,
) -> None:
    """Fill `out`. `upstream` [3, B] holds the largest logit, and the gradients of the total and of the logits' sum."""
    gradient_unit = None
    if span.dtype == torch.float16:
        # The logits' gradient is held in multiples of the largest upstream one, which keeps it in float16's range.
        magnitudes = upstream[1:].abs().nan_to_num(nan=0, posinf=0).flatten()
        gradient_unit = F.pad(magnitudes, (0, 1), value=1e-30).amax().view(1)  # the padding keeps it above 0
    head = _head(x, weight, span, kept, args)
    fill_gradients(head, slopes=upstream, grad_losses=None, gradient_unit=gradient_unit, out=out)
