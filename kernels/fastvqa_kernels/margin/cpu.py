"""Margin logits and row normalisation on the C++ kernels, which read float32 and bfloat16."""

import torch
from torch import Tensor

from .._core.native import cpu, widen_float16
from ..cross_entropy.cpu import KIND_CODES


def _readable(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else widen_float16(tensor)


def _writable(out: Tensor) -> Tensor:
    """Return `out`, or a buffer in its place if the kernels cannot write its dtype."""
    return torch.empty_like(out, dtype=torch.float32) if out.dtype == torch.float16 else out


def margin_logits(
    cosine: Tensor, margin: Tensor, target: Tensor | None, grad_output: Tensor | None, out: Tensor,
    d_margin: Tensor | None, kind: str, scale: float,
) -> None:  # fmt: skip
    buffer = _writable(out)
    inputs = widen_float16(cosine), widen_float16(margin), target, _readable(grad_output)
    cpu.margin_logits.default(*inputs, buffer, d_margin, KIND_CODES[kind], scale)
    if buffer is not out:
        out.copy_(buffer)


def unit_pair(
    x: Tensor, grad_x: Tensor | None, x_out: Tensor, weight: Tensor, grad_weight: Tensor | None, weight_out: Tensor
) -> None:
    """Normalises the rows of both, or takes a gradient back through that. An empty output is skipped."""
    for rows, grad_output, out in ((x, grad_x, x_out), (weight, grad_weight, weight_out)):
        if out.numel():
            buffer = _writable(out)
            cpu.unit_rows.default(widen_float16(rows), _readable(grad_output), buffer)
            if buffer is not out:
                out.copy_(buffer)
