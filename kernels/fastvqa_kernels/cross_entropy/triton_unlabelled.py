"""The sums over unlabelled classes in Triton: the library's product, and one program for each of its rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .._core.products import add_product
from .._core.triton_common import accumulate_softmax
from .._core.triton_launch import kernel, warps
from .chunked import chunks, kept_rows
from .rows import ANGULAR, LossArgs
from .spans import Span, Sums
from .triton import class_kind, margin_arguments, row_length
from .triton_rows import class_margins, class_weights, linear_logits, margin_logits, sigmoid, store_at_center


@triton.jit
def _is_labelled(target: tl.tensor, width: int, index: tl.tensor) -> tl.tensor:
    labelled = index < 0
    for k in range(width):
        labelled |= index == tl.load(target + k).to(tl.int32)
    return labelled


@kernel(aligned=["classes", "stride"], unaligned=["out", "upstream"])
def unlabelled_kernel(
    product: tl.tensor, gradient: tl.tensor, out: tl.tensor, upstream: tl.tensor, target: tl.tensor, rows: int,
    first_row: int, classes: int, stride: int, width: int, first_class: int, all_classes: int,
    bias: tl.tensor, class_weight: tl.tensor, softcap: tl.tensor,
    class_margin: tl.tensor, fixed_class_margin: float, group: tl.tensor, seed: tl.tensor, noise_std: float,
    noise_rows: int, scale: tl.tensor, fixed_scale: float,
    KIND: tl.constexpr, CENTERS: tl.constexpr, SUMS_LOGITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the sums to `out` [4, B], or with `upstream` [3, B] the product's gradient, which may take its place.

    KIND is "softmax", "binary" or the margin that every class gets, which may be "none".
    """
    FAST: tl.constexpr = product.dtype.element_ty != tl.float32
    at, row = tl.program_id(0).to(tl.int64) * stride, first_row + tl.program_id(0).to(tl.int64)
    extent, last_class = stride if CENTERS == 1 else classes, first_class + classes
    s = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    if group is not None:
        class_margin += tl.load(group + row) * all_classes
    top, total, logit_sum, by_scale = 0.0 if KIND == "binary" else -float("inf"), 0.0, 0.0, 0.0
    if upstream is not None:
        top, d_total = tl.load(upstream + row), tl.load(upstream + rows + row)
        d_logit_sum = tl.load(upstream + rows + rows + row)

    for start in range(0, extent, BLOCK):
        column = start + tl.arange(0, BLOCK)
        index = first_class + column
        if KIND == "softmax" or KIND == "binary":
            z, slope = linear_logits(product + at, bias, softcap, column, classes, stride)
            value, center = z, tl.zeros_like(column)
        else:
            margin = class_margins(
                class_margin, fixed_class_margin, seed, noise_std, row % noise_rows, index, last_class, False, FAST
            )
            z, slope, value, center = margin_logits(
                product + at, margin, s, column, classes, extent, KIND, CENTERS, FAST
            )
        shown = (column < classes) & ~_is_labelled(target + row * width, width, index)
        weights = class_weights(class_weight, index, last_class) if SUMS_LOGITS else 0.0
        if SUMS_LOGITS:
            logit_sum += tl.sum(tl.where(shown, weights * z, 0.0), 0)
        z = tl.where(shown, z, -float("inf"))

        if KIND == "binary":
            term, remainder = sigmoid(z)
            total += tl.sum(tl.where(z > 0, z, 0.0) + remainder, 0)
        else:
            old_top = top
            if upstream is None:
                top, total = accumulate_softmax(top, total, z, 0)
            origin = tl.where(top == -float("inf"), 0.0, top)
            term = tl.exp(z - origin)
            if scale is not None:
                by_scale = by_scale * tl.exp(old_top - origin) + tl.sum(term * value, 0)
        if upstream is not None:
            d_z = d_total * term + d_logit_sum * weights
            store_at_center(gradient + at, column, column < extent, tl.where(shown, d_z * slope, 0.0), center, CENTERS)

    if upstream is None:
        tl.store(out + row, top)
        tl.store(out + rows + row, total)
        tl.store(out + rows + rows + row, logit_sum)
        tl.store(out + rows + rows + rows + row, by_scale)


def new_kept(x: Tensor, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs) -> tuple[Tensor, Tensor]:
    """Room for the product, if it fits. The second tensor is the CPU's."""
    rows = x.shape[0] if keep and x.shape[0] <= kept_rows(weight, dtype) else 0
    return x.new_empty(rows, row_length(weight.shape[0]), dtype=dtype), x.new_empty(0)


def _inverse_norms(weight: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(weight, dim=1, keepdim=True, dtype=torch.float32)
    return norm.masked_fill_(norm == 0, 1).reciprocal_()


def _operand(weight: Tensor, dtype: torch.dtype, args: LossArgs) -> Tensor:
    """The weight as the products take it: with rows of zeros up to a length that suits cuBLAS."""
    columns, padding = weight.shape[0], row_length(weight.shape[0]) - weight.shape[0]
    if args.kind not in ANGULAR:
        return F.pad(weight.to(dtype), (0, 0, 0, padding)) if padding else weight.to(dtype)
    out = weight.new_empty(columns + padding, weight.shape[1], dtype=dtype)
    out[columns:] = 0
    torch.mul(weight, _inverse_norms(weight), out=out[:columns])
    return out


def _row_chunks(x: Tensor, operand: Tensor) -> Iterator[slice]:
    return chunks(x.shape[0], max(operand.shape[0], 1) * x.element_size(), at_least=x.shape[1])


def _launch(product: Tensor, part: slice, columns: int, span: Span, args: LossArgs, **buffers: Any) -> None:
    unlabelled_kernel[(product.shape[0],)](
        product,
        **buffers,
        target=args.target,
        rows=args.target.shape[0],
        first_row=part.start,
        classes=columns // args.sub_centers,
        stride=product.shape[1],
        width=args.target.shape[1],
        first_class=span.first_class,
        all_classes=span.all_classes,
        bias=args.bias,
        class_weight=args.class_weight,
        softcap=args.softcap or None,
        **margin_arguments(args),
        noise_rows=span.noise_rows,
        KIND=class_kind(args) if args.kind in ANGULAR else args.kind,
        CENTERS=args.sub_centers,
        SUMS_LOGITS=args.smoothing > 0,
        BLOCK=4096,
        **warps(16),
    )


def forward(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> tuple[Sums, Tensor]:
    """The sums, and the total's slope in the scale."""
    out, x, operand = x.new_empty(4, x.shape[0]), x.to(span.dtype), _operand(weight, span.dtype, args)
    for part in _row_chunks(x, operand):
        product = torch.mm(x[part], operand.T, out=kept[0][part] if len(kept[0]) else None)
        _launch(product, part, weight.shape[0], span, args, gradient=None, out=out, upstream=None)
        del product  # before the next chunk is made
    top, total, logit_sum, by_scale = (row.clone() for row in out)  # an operator's outputs may not share memory
    return Sums(top, total, logit_sum), by_scale


def backward(
    x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs, upstream: Tensor, d_x: Tensor | None,
    d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    """Fills the last three."""
    # The product's gradient is stored as a multiple of this, which keeps it within float16's range.
    unit = F.pad(upstream[1:].abs().nan_to_num(0, 0).flatten(), (0, 1), value=1e-30).amax().view(1)
    upstream, columns = torch.cat([upstream[:1], upstream[1:] / unit]), weight.shape[0]
    x, operand = x.to(span.dtype), _operand(weight, span.dtype, args)
    of_weight, of_bias = (
        None if out is None else upstream.new_zeros(len(operand), *out.shape[1:]) for out in (d_weight, d_bias)
    )
    for part in _row_chunks(x, operand):
        product = kept[0][part] if len(kept[0]) else torch.mm(x[part], operand.T)
        gradient = torch.empty_like(product) if len(kept[0]) else product
        _launch(product, part, columns, span, args, gradient=gradient, out=None, upstream=upstream)
        if args.sub_centers > 1:  # the kernel stops at the last class
            gradient[:, columns:] = 0
        if d_x is not None:
            add_product(d_x[part], gradient, operand, overwrite=True)
        if of_weight is not None:
            add_product(of_weight, gradient.T, x[part])
        if of_bias is not None:
            of_bias += gradient.sum(0, dtype=torch.float32)
        del product, gradient
    if d_x is not None:
        d_x *= unit
    if d_bias is not None and of_bias is not None:
        torch.mul(of_bias[:columns], unit, out=d_bias)
    if d_weight is not None and of_weight is not None:
        of_weight, factor = of_weight[:columns], unit
        if args.kind in ANGULAR:  # back through the normalisation
            inverse = _inverse_norms(weight)
            of_weight.addcmul_(weight, (of_weight * weight).sum(1, keepdim=True) * inverse * inverse, value=-1)
            factor = unit * inverse
        torch.mul(of_weight, factor, out=d_weight)
