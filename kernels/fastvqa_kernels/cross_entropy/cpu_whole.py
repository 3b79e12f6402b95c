"""A head's whole loss on a CPU, in one C++ call each way: normalisation, products, each row's loss and the mean.

The products read the weight as it is stored, and leave out the rows that have no label. With `u` [M, R] the head is
a low-rank one, whose logits are x @ u @ weight [R, C]. Otherwise they are x [B, M] @ weight [C, M].T.

Small calls take this route too, so the C++ operators get their arguments by position, which is faster than by keyword.
"""

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy, wants_gradient
from .._core.memory import empty, empty_like
from .._core.native import cpu, widen_float16
from .._core.products import prefers_own_products
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import chunked, reference
from .cpu import KIND_CODES, as_float, kind_options
from .cpu_unlabelled import tiles_win
from .rows import MARGIN_KINDS, PARTIALS_INPUTS, LossArgs, row_gradients

REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}  # as in csrc/cpu/bind_whole.cpp
SMALL_BELOW = 1 << 21  # multiply-adds; in a smaller product, the cost of a call counts for more than its speed
MAX_NARROW_WIDTH = 256  # up to here, the logits' trips through memory cost as much as a bfloat16 product
MAX_INPUTS = 1 << 21  # entries of x; a larger one does not stay in the cache, and the library's products then win

# The loss, and what the backward pass needs. `_new_results` describes them.
_Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
# The gradients of x, u, the weight and the bias.
_HeadGradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def is_small(rows: int, weights: int) -> bool:
    """Return whether a product of so many rows with a matrix of so many entries is too small for a library to win."""
    return sizes_satisfy((rows + 8) * weights < SMALL_BELOW)


def _needs_backward(x: Tensor, u: Tensor | None, weight: Tensor, args: LossArgs) -> bool:
    return wants_gradient(x, weight, u, args.bias, args.score, args.target_margin, args.scale)


def suits(x: Tensor, u: Tensor | None, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> bool:
    """Return whether this is the fastest route for the head, among those that keep its logits within their limit."""
    if args.backend != "cpu":
        return False
    rows = x.shape[0]
    if u is None:
        columns, width = weight.shape
    else:
        width, columns = weight.shape
    has_margin = args.kind in MARGIN_KINDS
    buffers = 2 if has_margin else 1  # of float32 [B, C]: the logits' gradient, and a margin's cosines
    if not sizes_satisfy(rows <= chunked.chunk_rows(4 * buffers * columns, at_least=width // buffers)):
        return False
    if is_small(rows, width * columns):
        return True
    if not (prefers_own_products(dtype) and sizes_satisfy(rows * width <= MAX_INPUTS)):
        return False
    # The tiles of cpu_unlabelled.py keep one buffer in the products' dtype, and none without a backward pass.
    keeps_more_than_tiles = has_margin or dtype != torch.float32 or not _needs_backward(x, u, weight, args)
    if keeps_more_than_tiles and tiles_win(rows, width, columns, dtype):
        return False
    # A plain head in bfloat16 needs no copy, so the library has no more to do than we have, and wins on a wide one.
    is_plain_bfloat16 = not has_margin and u is None and weight.dtype == dtype == torch.bfloat16
    return not (is_plain_bfloat16 and width > MAX_NARROW_WIDTH)


def multiplies_in_bfloat16(dtype: torch.dtype) -> bool:
    """Return whether the C++ products multiply in bfloat16. Otherwise they widen their operands to float32."""
    return dtype == torch.bfloat16 and prefers_own_products(dtype)


def as_operand(weight: Tensor, may_be_transposed: bool = True) -> Tensor:
    """Return the weight itself if the C++ products can read it, and otherwise a copy that they can."""
    weight = widen_float16(weight)
    if weight.is_contiguous() or (may_be_transposed and weight.mT.is_contiguous()):
        return weight
    return weight.contiguous()


def _operands(x: Tensor, u: Tensor | None, weight: Tensor, args: LossArgs) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return x, u and the weight as the C++ products read them."""
    if u is not None:
        u = as_operand(u)
    return x.float().contiguous(), u, as_operand(weight, may_be_transposed=args.kind not in MARGIN_KINDS)


def _new_results(
    x: Tensor, u: Tensor | None, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs
) -> _Results:
    """Allocate the loss and, with `keep`, these four tensors for the backward pass.

    - inverse_count: one over a mean's divisor.
    - partials: as in `RowResults`.
    - grad_logits: each row's loss differentiated by its products.
    - extra: a low-rank head's x @ u, or a margin's cosines with the weight's inverse norms in a last row, or None.

    In the last two, the room for rows without a label is left unwritten.
    """
    rows, labels = args.target.shape
    loss_shape = (rows,) if args.reduction == "none" else ()
    loss = x.new_empty(size=loss_shape, dtype=torch.float32)
    if not keep:
        return loss, None, None, None, None
    columns = weight.shape[0] if u is None else weight.shape[1]
    padded_columns = (columns + 15) // 16 * 16
    extra = None
    if u is not None:
        extra = loss.new_empty(size=(rows, u.shape[1]))
    elif args.kind in MARGIN_KINDS:
        extra = empty(loss, (rows + 1, padded_columns))
    inverse_count = loss.new_empty(size=())
    partials = loss.new_empty(size=(rows, 1 + 2 * labels))
    grad_logits = empty(loss, (rows, padded_columns))
    return loss, inverse_count, partials, grad_logits, extra


@operator(_new_results)
def _whole_loss(
    x: Tensor, u: Tensor | None, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs
) -> _Results:
    """Return the tensors of `_new_results`, filled."""
    results = _new_results(x, u, weight, dtype, keep, args)
    kernel = cpu.whole_margin_loss if args.kind in MARGIN_KINDS else cpu.whole_linear_loss
    kernel.default(
        *_operands(x, u, weight, args),
        args.target,
        as_float(args.score),
        args.ignore_index,
        KIND_CODES[args.kind],
        multiplies_in_bfloat16(dtype),
        REDUCTIONS[args.reduction],
        *results,
        *kind_options(args),
    )
    return results


def _new_gradients(x: Tensor, u: Tensor | None, weight: Tensor, asked: list[bool], *_: object) -> _HeadGradients:
    """Allocate those that are `asked` for among the gradients of x, u, the weight and the bias."""
    wants_x, wants_u, wants_weight, wants_bias = asked
    d_x = d_u = d_weight = d_bias = None
    if wants_x:
        d_x = torch.empty_like(x)
    if wants_u and u is not None:
        d_u = torch.empty_like(u)
    if wants_weight:
        d_weight = empty_like(weight)
    if wants_bias:
        classes = weight.shape[0] if u is None else weight.shape[1]
        d_bias = x.new_empty(size=(classes,))
    return d_x, d_u, d_weight, d_bias


@operator(_new_gradients)
def _whole_loss_backward(
    x: Tensor,
    u: Tensor | None,
    weight: Tensor,
    asked: list[bool],
    grad_output: Tensor,
    inverse_count: Tensor,
    grad_logits: Tensor,
    extra: Tensor | None,
    target: Tensor,
    ignore_index: int,
    kind: str,
    centers: int,
    dtype: torch.dtype,
) -> _HeadGradients:
    """Return the tensors of `_new_gradients`, filled. x, u and the weight are as `_operands` gives them."""
    gradients = _new_gradients(x, u, weight, asked)
    cpu.whole_loss_backward.default(
        x,
        u,
        weight,
        target,
        ignore_index,
        KIND_CODES[kind],
        centers,
        multiplies_in_bfloat16(dtype),
        grad_output.contiguous(),
        inverse_count,
        grad_logits,
        extra,
        *gradients,
    )
    return gradients


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    args = saved.args
    needs = saved.needs
    if not saved.keep:  # the program was exported without gradients, so its forward pass kept nothing
        results = _whole_loss(saved.x, saved.u, saved.weight, saved.dtype, True, args)
        _, saved.inverse_count, saved.partials, saved.grad_logits, saved.extra = results
    has_extra = saved.u is not None or args.kind in MARGIN_KINDS  # otherwise a traced call has an empty tensor for it
    asked = ["x" in needs, "u" in needs, "weight" in needs, "bias" in needs]
    d_x, d_u, d_weight, d_bias = _whole_loss_backward(
        *_operands(saved.x, saved.u, saved.weight, args),
        asked,
        grad_output,
        saved.inverse_count,
        saved.grad_logits,
        saved.extra if has_extra else None,
        args.target,
        args.ignore_index,
        args.kind,
        args.sub_centers,
        saved.dtype,
    )
    gradients = {"x": d_x, "u": d_u, "weight": d_weight, "bias": d_bias}
    if not needs.isdisjoint(PARTIALS_INPUTS):
        grad_losses = saved.inverse_count * grad_output
        gradients |= row_gradients(saved.partials * grad_losses.unsqueeze(-1), needs)
    return gradients


def reference_loss(x: Tensor, u: Tensor | None, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> Tensor:
    """Return what `whole_loss` does, by plain PyTorch and in float32 whatever `dtype` is."""
    if u is not None:
        return reference.head_loss(x.float() @ u.float(), weight.T, args)
    if args.kind in MARGIN_KINDS:
        return reference.margin_cross_entropy(x, weight, args)
    return reference.head_loss(x, weight, args)


register_derivatives(
    _whole_loss,
    _backward,
    lambda x, u, weight, dtype, keep, args: reference_loss(x, u, weight, dtype, args),
    outputs=("_", "inverse_count", "partials", "grad_logits", "extra"),
)


def whole_loss(x: Tensor, u: Tensor | None, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> Tensor:
    """Return the loss, with products in `dtype`. The arguments are checked, but not yet normalised or cast."""
    return _whole_loss(x, u, weight, dtype, _needs_backward(x, u, weight, args), args)[0]
