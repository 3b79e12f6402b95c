"""A head in chunks of classes, on the library's products.

A chunk has all the rows, so one product finishes its part of the weight's gradient, which is rounded once and needs no
sum in float32. The upstream gradient is folded into that product's operand. Only x's gradient is summed over chunks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.products import add_product
from . import triton_spans
from .by_class import GradientBuffers, Kept
from .chunked import class_chunks
from .rows import LossArgs, RowResults
from .spans import Span
from .triton import row_length


class Head(NamedTuple):
    """Some whole classes of a head, and the batch that meets them."""

    x: Tensor  # in the products' dtype
    weight: Tensor
    span: Span
    args: LossArgs  # whose bias is that of these classes
    normalises: bool = False  # whether the weight's rows are still to be brought to length 1
    kept: Tensor | None = None  # room for the products of all chunks, one after another


def _chunks(head: Head) -> Iterator[tuple[slice, Head]]:
    """Each chunk's rows of the weight, and the chunk as a head of its own."""
    x, weight, span, args, normalises, kept = head
    for part in class_chunks(x, weight.shape[0], multiple=row_length(1) * args.sub_centers):
        chunk_span = span._replace(first_class=span.first_class + part.start // args.sub_centers)
        chunk_args = args if args.bias is None else args._replace(bias=args.bias[part])
        room = None
        if kept is not None:
            room = kept.view(-1)[len(x) * part.start : len(x) * row_length(part.stop)].view(len(x), -1)
        yield part, Head(x, weight[part], chunk_span, chunk_args, normalises, room)


def _inverse_norms(weight: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(weight, dim=1, keepdim=True, dtype=torch.float32)
    return norm.masked_fill_(norm == 0, 1).reciprocal_()


def _operand(chunk: Head) -> Tensor:
    """The weight as the products take it: with rows of zeros up to a length that suits cuBLAS."""
    columns, width = chunk.weight.shape
    padding = row_length(columns) - columns
    if not chunk.normalises:
        operand = chunk.weight.to(chunk.span.dtype).contiguous()
        return F.pad(operand, (0, 0, 0, padding)) if padding else operand
    operand = chunk.x.new_empty(columns + padding, width)
    operand[columns:] = 0
    torch.mul(chunk.weight, _inverse_norms(chunk.weight), out=operand[:columns])
    return operand


def _add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    """Adds a @ b to a float32 total, without rounding it to the operands' dtype."""
    if total.is_cpu:  # under Triton's interpreter; only cuBLAS takes half precision to float32
        a = a.float()
        b = b.float()
    add_product(total, a, b, overwrite=overwrite)


def span_sums(head: Head) -> Tensor:
    """The sums over the unlabelled classes, [spans, 4, B]."""
    rows = head.x.shape[0]
    chunks = [chunk for _, chunk in _chunks(head)]
    counts = [triton_spans.count_spans(rows, len(chunk.weight) // head.args.sub_centers) for chunk in chunks]
    sums = head.x.new_empty(sum(counts), 4, rows, dtype=torch.float32)
    for chunk, of_chunk in zip(chunks, sums.split(counts), strict=True):
        product = torch.mm(head.x, _operand(chunk).T, out=chunk.kept)
        triton_spans.sum_spans(product, 0, len(chunk.weight), chunk.span, chunk.args, of_chunk)
        del product  # before the next chunk is made
    return sums


def _weight_gradient(chunk: Head, gradient: Tensor, unit: Tensor | None, out: Tensor) -> None:
    """Fills a chunk's part of the weight's gradient. Where it can, the product writes straight into it."""
    is_plain = unit is None and not chunk.normalises
    if is_plain and out.dtype == gradient.dtype and out.is_contiguous() and len(out) == gradient.shape[1]:
        torch.mm(gradient.T, chunk.x, out=out)
        return
    exact = out.new_empty(gradient.shape[1], out.shape[1], dtype=torch.float32)
    _add_product(exact, gradient.T, chunk.x, overwrite=True)
    exact = exact[: len(out)]
    factor = unit
    if chunk.normalises:
        inverse = _inverse_norms(chunk.weight)
        exact.addcmul_(chunk.weight, (exact * chunk.weight).sum(1, keepdim=True) * inverse * inverse, value=-1)
        factor = inverse if unit is None else unit * inverse
    _store(exact, factor, out)


def _store(exact: Tensor, factor: Tensor | None, out: Tensor) -> None:
    if factor is None:
        out.copy_(exact)
    else:
        torch.mul(exact, factor, out=out)


def fill_gradients(
    head: Head, slopes: Tensor, factors: Tensor | None, unit: Tensor | None, out: GradientBuffers
) -> None:
    """Fills `out`. The three before it are as `triton_spans.to_gradient` takes them."""
    d_x = out.x
    if d_x is not None and d_x.dtype != torch.float32:
        d_x = torch.empty_like(d_x, dtype=torch.float32)
    for part, chunk in _chunks(head):
        columns = len(chunk.weight)
        operand = _operand(chunk)
        product = torch.mm(head.x, operand.T) if chunk.kept is None else chunk.kept
        gradient = product if chunk.kept is None else torch.empty_like(product)
        triton_spans.to_gradient(product, 0, columns, chunk.span, chunk.args, gradient, slopes, factors, unit)
        if d_x is not None:
            _add_product(d_x, gradient, operand, overwrite=part.start == 0)
        del operand
        if out.weight is not None:
            _weight_gradient(chunk, gradient, unit, out.weight[part])
        if out.bias is not None:
            _store(gradient.sum(0, dtype=torch.float32)[:columns], unit, out.bias[part])
        del product, gradient  # before the next chunk is made
    if d_x is not None and out.x is not None:
        _store(d_x, unit, out.x)


def _whole(x: Tensor, weight: Tensor, args: LossArgs) -> Head:
    return Head(x, weight, triton_spans.whole_span(x, weight, args), args)


def forward(x: Tensor, weight: Tensor, dtype: torch.dtype, for_x: bool, out: RowResults, args: LossArgs) -> Kept:
    """Fills `out`. x and the weight are in `dtype` already, and for a margin their rows have length 1."""
    return Kept(triton_spans.join(span_sums(_whole(x, weight, args)), x, weight, 0, out, args), None, None)


def backward(
    x: Tensor, weight: Tensor, kept: Kept, factors: Tensor, unit: Tensor | None, out: GradientBuffers, args: LossArgs
) -> None:
    """Fills `out`, for these upstream gradients of the rows' losses."""
    fill_gradients(_whole(x, weight, args), kept.slopes, factors, unit, out)
