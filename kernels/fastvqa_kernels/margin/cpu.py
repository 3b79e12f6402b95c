"""Margin logits and row normalisation on the C++ kernels, which read and write float32 and bfloat16.

Given an upstream gradient, each kernel is its own backward pass.
"""

import torch
from torch import Tensor

from .._core.native import cpu, widen_float16
from ..cross_entropy.cpu import KIND_CODES


def _widen_gradient(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else widen_float16(gradient)


def _writable(out: Tensor) -> Tensor:
    """Return `out`, or a float32 buffer in its place if the kernels cannot write its dtype."""
    if out.dtype == torch.float16:
        return torch.empty_like(out, dtype=torch.float32)
    return out


def margin_logits(
    cosine: Tensor,
    margin: Tensor,
    target: Tensor | None,
    grad_output: Tensor | None,
    out: Tensor,
    d_margin: Tensor | None,
    kind: str,
    scale: float,
) -> None:
    """Fill `out` [B, C] with the margin logits or, given `grad_output`, with the cosines' gradient.

    The margin is [B or 1, C or 1], and `grad_output` [B or 1, C]. `d_margin` [B, C] gets the margin's gradient at
    each cosine, if it is given.
    """
    buffer = _writable(out)
    cpu.margin_logits.default(
        widen_float16(cosine), widen_float16(margin), target,
        _widen_gradient(grad_output),
        buffer, d_margin,  # written
        KIND_CODES[kind], scale,
    )  # fmt: skip
    if buffer is not out:
        out.copy_(buffer)


def unit_pair(
    x: Tensor, grad_x: Tensor | None, x_out: Tensor, weight: Tensor, grad_weight: Tensor | None, weight_out: Tensor
) -> None:
    """Write the rows of x and of the weight at unit length or, given their gradients, take those back through that.

    An empty output is skipped.
    """
    for rows, grad_output, out in ((x, grad_x, x_out), (weight, grad_weight, weight_out)):
        if out.numel():
            buffer = _writable(out)
            cpu.unit_rows.default(widen_float16(rows), _widen_gradient(grad_output), buffer)
            if buffer is not out:
                out.copy_(buffer)
