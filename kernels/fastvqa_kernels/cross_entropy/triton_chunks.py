"""A head on a GPU in chunks of classes, on the library's matrix products and the kernels of triton_spans.py.

A chunk has all B rows of the batch, so one product finishes its part of the weight's gradient, which is rounded once
and needs no sum in float32. The upstream gradient is folded into that product's operand. Only x's gradient is summed
over the chunks. `forward` and `backward` are the "chunks" method of by_class.py.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.products import add_product
from . import triton_spans
from .by_class import Kept
from .chunked import class_chunks
from .rows import GradientBuffers, LossArgs, RowResults
from .spans import Span
from .triton import row_length


class Head(NamedTuple):
    """A batch and some consecutive classes of a head, with all their sub-centres."""

    x: Tensor  # [B, M], in the products' dtype
    weight: Tensor  # these classes' rows
    span: Span  # where they lie in the whole head
    args: LossArgs  # whose bias is that of these classes
    normalises: bool = False  # whether the weight's rows must still be scaled to length 1
    kept: Tensor | None = None  # room for the products of all chunks, one after another, if they are kept


def _chunks(head: Head) -> Iterator[tuple[slice, Head]]:
    """Yield each chunk's rows of the weight, and the chunk as a head of its own."""
    rows = len(head.x)
    centers = head.args.sub_centers
    for part in class_chunks(head.x, head.weight.shape[0], multiple=row_length(1) * centers):
        span = head.span._replace(first_class=head.span.first_class + part.start // centers)
        args = head.args
        if args.bias is not None:
            args = args._replace(bias=args.bias[part])
        kept = None
        if head.kept is not None:
            kept = head.kept.view(-1)[rows * part.start : rows * row_length(part.stop)].view(rows, -1)
        yield part, head._replace(weight=head.weight[part], span=span, args=args, kept=kept)


def _inverse_norms(weight: Tensor) -> Tensor:
    """Return one over each row's length, [rows, 1] in float32, with 1 for a row of zeros."""
    norm = torch.linalg.vector_norm(weight, dim=1, keepdim=True, dtype=torch.float32)
    return norm.masked_fill_(norm == 0, 1).reciprocal_()


def _operand(chunk: Head) -> Tensor:
    """Return the chunk's weight as the products take it: cast, normalised if need be, and padded for cuBLAS."""
    columns, width = chunk.weight.shape
    padding = row_length(columns) - columns
    if chunk.normalises:
        operand = chunk.x.new_empty(columns + padding, width)
        operand[columns:] = 0
        torch.mul(chunk.weight, _inverse_norms(chunk.weight), out=operand[:columns])
        return operand
    operand = chunk.weight.to(chunk.span.dtype).contiguous()
    if padding:
        operand = F.pad(operand, (0, 0, 0, padding))
    return operand


def _add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    """Add a @ b to a float32 total, or store it there, without rounding it to the operands' dtype."""
    if total.is_cpu:  # under Triton's interpreter; only cuBLAS multiplies half precision into float32
        a = a.float()
        b = b.float()
    add_product(total, a, b, overwrite=overwrite)


def _store(values: Tensor, factor: Tensor | None, out: Tensor) -> None:
    """Write values · factor into `out`, in its dtype. A factor of None means 1."""
    if factor is None:
        out.copy_(values)
    else:
        torch.mul(values, factor, out=out)


def span_sums(head: Head) -> Tensor:
    """Return the sums [spans, 4, B] over the unlabelled classes, as triton_spans.py lays them out, for all chunks."""
    rows = head.x.shape[0]
    chunks = [chunk for _, chunk in _chunks(head)]
    span_counts = [triton_spans.count_spans(rows, len(chunk.weight) // head.args.sub_centers) for chunk in chunks]
    sums = head.x.new_empty(sum(span_counts), 4, rows, dtype=torch.float32)
    for chunk, chunk_sums in zip(chunks, sums.split(span_counts), strict=True):
        product = torch.mm(head.x, _operand(chunk).T, out=chunk.kept)
        triton_spans.sum_spans(product, len(chunk.weight), chunk.span, chunk.args, sums=chunk_sums)
        del product  # before the next chunk is allocated
    return sums


def _weight_gradient(chunk: Head, grad_logits: Tensor, gradient_unit: Tensor | None, out: Tensor) -> None:
    """Fill a chunk's part of the weight's gradient. Where it can, the product writes straight into `out`."""
    needs_no_scaling = gradient_unit is None and not chunk.normalises
    fits_out = out.dtype == grad_logits.dtype and out.is_contiguous() and len(out) == grad_logits.shape[1]
    if needs_no_scaling and fits_out:
        torch.mm(grad_logits.T, chunk.x, out=out)
        return
    gradient = out.new_empty(grad_logits.shape[1], out.shape[1], dtype=torch.float32)
    _add_product(gradient, grad_logits.T, chunk.x, overwrite=True)
    gradient = gradient[: len(out)]
    factor = gradient_unit
    if chunk.normalises:  # back through w / |w|: remove the part along w, and divide by |w|
        inverse_norm = _inverse_norms(chunk.weight)
        along_weight = (gradient * chunk.weight).sum(1, keepdim=True) * inverse_norm * inverse_norm
        gradient.addcmul_(chunk.weight, along_weight, value=-1)
        factor = inverse_norm if gradient_unit is None else gradient_unit * inverse_norm
    _store(gradient, factor, out)


def fill_gradients(
    head: Head, slopes: Tensor, grad_losses: Tensor | None, gradient_unit: Tensor | None, out: GradientBuffers
) -> None:
    """Fill `out`, a chunk at a time.

    Args:
        head: The batch and the classes.
        slopes: The numbers for each row from which its logits' gradient follows. triton_spans.py lists them.
        grad_losses: The upstream gradient of each row's loss, [B]. None means 1.
        gradient_unit: For float16, the number [1] in multiples of which the logits' gradient is held.
        out: The gradients to fill.
    """
    d_x = out.x
    if d_x is not None and d_x.dtype != torch.float32:
        d_x = torch.empty_like(d_x, dtype=torch.float32)
    for part, chunk in _chunks(head):
        columns = len(chunk.weight)
        operand = _operand(chunk)
        if chunk.kept is None:
            product = torch.mm(head.x, operand.T)
            grad_logits = product
        else:  # a kept product is not overwritten, since the backward pass may run again
            product = chunk.kept
            grad_logits = torch.empty_like(product)
        triton_spans.to_gradient(
            product,
            columns,
            chunk.span,
            chunk.args,
            out=grad_logits,
            slopes=slopes,
            grad_losses=grad_losses,
            gradient_unit=gradient_unit,
        )
        if d_x is not None:
            _add_product(d_x, grad_logits, operand, overwrite=part.start == 0)
        del operand
        if out.weight is not None:
            _weight_gradient(chunk, grad_logits, gradient_unit, out.weight[part])
        if out.bias is not None:
            _store(grad_logits.sum(0, dtype=torch.float32)[:columns], gradient_unit, out.bias[part])
        del product, grad_logits  # before the next chunk is allocated
    if d_x is not None and out.x is not None:
        _store(d_x, gradient_unit, out.x)


def _whole_head(x: Tensor, weight: Tensor, args: LossArgs) -> Head:
    return Head(x, weight, triton_spans.whole_span(x, weight, args), args)


def forward(x: Tensor, weight: Tensor, dtype: torch.dtype, wants_d_x: bool, out: RowResults, args: LossArgs) -> Kept:
    """Fill `out`, and return what `backward` needs.

    x and the weight are in `dtype` already, and for a margin their rows have length 1. This method has no use for
    `wants_d_x`.
    """
    sums = span_sums(_whole_head(x, weight, args))
    slopes = triton_spans.join(sums, x, weight, 0, out, args)
    return Kept(slopes, unit_x=None, d_x=None)


def backward(
    x: Tensor,
    weight: Tensor,
    kept: Kept,
    grad_losses: Tensor,
    gradient_unit: Tensor | None,
    out: GradientBuffers,
    args: LossArgs,
) -> None:
    """Fill `out`. `grad_losses` and `gradient_unit` are as in `fill_gradients`."""
    fill_gradients(_whole_head(x, weight, args), kept.slopes, grad_losses, gradient_unit, out)
