"""The sums over a shard's unlabelled classes in Triton, in chunks of classes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.labels import NO_LABEL
from .by_class import GradientBuffers
from .chunked import max_kept_rows
from .rows import MARGIN_KINDS, LossArgs
from .spans import Span, Sums
from .triton import row_length
from .triton_chunks import Head, fill_gradients, span_sums
from .triton_spans import merge


def new_kept(x: Tensor, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs) -> tuple[Tensor, Tensor]:
    """Room for the product, if it fits. The second tensor is the CPU's."""
    rows = x.shape[0] if keep and x.shape[0] <= max_kept_rows(weight, dtype) else 0
    return x.new_empty(rows, row_length(weight.shape[0]), dtype=dtype), x.new_empty(0)


def _head(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> Head:
    args = args._replace(ignore_index=NO_LABEL)  # as the labels say it by now
    return Head(x.to(span.dtype), weight, span, args, args.kind in MARGIN_KINDS, kept[0] if kept[0].numel() else None)


def forward(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> tuple[Sums, Tensor]:
    """The sums, and the total's slope in the scale."""
    top, total, logit_sum, by_scale = merge(span_sums(_head(x, weight, span, kept, args)))
    return Sums(top, total, logit_sum), by_scale


def backward(
    x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs, upstream: Tensor, d_x: Tensor | None,
    d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    """Fills the last three."""
    unit = None
    if span.dtype == torch.float16:  # the product's gradient is held as a multiple of this, which keeps it in range
        unit = F.pad(upstream[1:].abs().nan_to_num(0, 0).flatten(), (0, 1), value=1e-30).amax().view(1)
    fill_gradients(_head(x, weight, span, kept, args), upstream, None, unit, GradientBuffers(d_x, d_weight, d_bias))
