"""A head's whole loss on a CPU, in one C++ call each way: products, normalisation, rows' losses and mean.

The products read the weight as it is stored, and leave out the rows that have no label. With `u` the head is a low-rank
one, whose logits are x @ u @ weight. Otherwise they are x @ weight.T.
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
from .rows import MARGIN_KINDS, LossArgs, row_gradients

Maybe = Tensor | None
REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}  # as in csrc/cpu/bind_whole.cpp
SMALL_BELOW = 1 << 21  # multiply-adds; in a smaller product the cost of a call counts for more than its rate
MAX_NARROW_WIDTH = 256  # up to here the logits' trips through memory cost as much as a bfloat16 product
MAX_INPUTS = 1 << 21  # of all rows; a larger x does not stay in the cache, and the library's products are then faster


def is_small(rows: int, weights: int) -> bool:
    """Whether a product of so many rows with so many weights is too small for any library to beat our call."""
    return sizes_satisfy((rows + 8) * weights < SMALL_BELOW)


def _keeps(x: Tensor, u: Maybe, weight: Tensor, args: LossArgs) -> bool:
    """Whether a backward pass may follow."""
    return wants_gradient(x, weight, u, args.bias, args.score, args.target_margin, args.scale)


def suits(x: Tensor, u: Maybe, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> bool:
    """Whether this is the fastest route for the head, among those that keep its logits within their bound."""
    if args.backend != "cpu":
        return False
    rows = x.shape[0]
    columns, width = weight.shape if u is None else weight.shape[::-1]
    buffers = 2 if args.kind in MARGIN_KINDS else 1
    if not sizes_satisfy(rows <= chunked.chunk_rows(4 * buffers * columns, at_least=width // buffers)):
        return False
    if is_small(rows, width * columns):
        return True
    if not (prefers_own_products(dtype) and sizes_satisfy(rows * width <= MAX_INPUTS)):
        return False
    # The tiles keep one buffer in the products' dtype, and none without a backward pass.
    keeps_more_than_tiles = buffers > 1 or dtype != torch.float32 or not _keeps(x, u, weight, args)
    if keeps_more_than_tiles and tiles_win(rows, width, columns, dtype):
        return False
    needs_no_copy = args.kind not in MARGIN_KINDS and u is None and weight.dtype == dtype == torch.bfloat16
    return not (needs_no_copy and width > MAX_NARROW_WIDTH)  # and so the library has no more to do than we have


def multiplies_in_bfloat16(dtype: torch.dtype) -> bool:
    """Whether the C++ products multiply in bfloat16. Otherwise they widen their operands."""
    return dtype == torch.bfloat16 and prefers_own_products(dtype)


def as_operand(weight: Tensor, may_be_transposed: bool = True) -> Tensor:
    """The weight itself if the C++ products can read it, and otherwise a copy."""
    weight = widen_float16(weight)
    if weight.is_contiguous() or (may_be_transposed and weight.mT.is_contiguous()):
        return weight
    return weight.contiguous()


def _operands(x: Tensor, u: Maybe, weight: Tensor, args: LossArgs) -> tuple[Tensor, Maybe, Tensor]:
    first = None if u is None else as_operand(u)
    return x.float().contiguous(), first, as_operand(weight, args.kind not in MARGIN_KINDS)


def _new_results(
    x: Tensor, u: Maybe, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs
) -> tuple[Tensor, Maybe, Maybe, Maybe, Maybe]:
    """The loss, and with `keep` what the backward pass needs. The last two leave the room of ignored rows unwritten.

    - share: one over a mean's divisor.
    - partials: as in RowResults.
    - gradient: each row's loss differentiated by its products.
    - extra: a low-rank head's x @ u, or a margin's cosines with the weight's inverse norms in a last row.
    """
    rows, labels = args.target.shape
    loss = x.new_empty(size=(rows,) if args.reduction == "none" else (), dtype=torch.float32)
    if not keep:
        return loss, None, None, None, None
    stride = (weight.shape[0 if u is None else 1] + 15) // 16 * 16
    extra = None
    if u is not None:
        extra = loss.new_empty(size=(rows, u.shape[1]))
    elif args.kind in MARGIN_KINDS:
        extra = empty(loss, (rows + 1, stride))
    share = loss.new_empty(size=())
    partials = loss.new_empty(size=(rows, 1 + 2 * labels))
    return loss, share, partials, empty(loss, (rows, stride)), extra


@operator(_new_results)
def _whole_loss(
    x: Tensor, u: Maybe, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs
) -> tuple[Tensor, Maybe, Maybe, Maybe, Maybe]:
    results = _new_results(x, u, weight, dtype, keep, args)
    run = cpu.whole_margin_loss if args.kind in MARGIN_KINDS else cpu.whole_linear_loss
    labels = args.target, as_float(args.score), args.ignore_index
    method = KIND_CODES[args.kind], multiplies_in_bfloat16(dtype), REDUCTIONS[args.reduction]
    run.default(*_operands(x, u, weight, args), *labels, *method, *results, *kind_options(args))
    return results


def _new_gradients(x: Tensor, u: Maybe, weight: Tensor, asked: list[bool]) -> tuple[Maybe, Maybe, Maybe, Maybe]:
    """For the operands as the C++ products read them, and for the bias."""
    return (
        torch.empty_like(x) if asked[0] else None,
        torch.empty_like(u) if asked[1] and u is not None else None,
        empty_like(weight) if asked[2] else None,
        x.new_empty(size=(weight.shape[0 if u is None else 1],)) if asked[3] else None,
    )


def _fake_gradients(
    grad_output: Tensor, x: Tensor, u: Maybe, weight: Tensor, target: Tensor, share: Tensor, gradient: Tensor,
    extra: Maybe, asked: list[bool], ignore_index: int, kind: str, centers: int, dtype: torch.dtype,
) -> tuple[Maybe, Maybe, Maybe, Maybe]:  # fmt: skip
    return _new_gradients(x, u, weight, asked)


@operator(_fake_gradients)
def _whole_loss_backward(
    grad_output: Tensor, x: Tensor, u: Maybe, weight: Tensor, target: Tensor, share: Tensor, gradient: Tensor,
    extra: Maybe, asked: list[bool], ignore_index: int, kind: str, centers: int, dtype: torch.dtype,
) -> tuple[Maybe, Maybe, Maybe, Maybe]:  # fmt: skip
    """The gradients of x, u, the weight and the bias, where they are `asked` for."""
    gradients = _new_gradients(x, u, weight, asked)
    method = ignore_index, KIND_CODES[kind], centers, multiplies_in_bfloat16(dtype)
    kept = share, gradient, extra
    cpu.whole_loss_backward.default(x, u, weight, target, *method, grad_output.contiguous(), *kept, *gradients)
    return gradients


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    args = saved.args
    needs = saved.needs
    kept = saved.share, saved.partials, saved.gradient, saved.extra
    if not saved.keep:  # the program was exported without gradients
        kept = _whole_loss(saved.x, saved.u, saved.weight, saved.dtype, True, args)[1:]
    share, partials, gradient, extra = kept
    if saved.u is None and args.kind not in MARGIN_KINDS:
        extra = None  # a traced call has an empty tensor for it
    d_x, d_u, d_weight, d_bias = _whole_loss_backward(
        grad_output,
        *_operands(saved.x, saved.u, saved.weight, args),
        args.target,
        share,
        gradient,
        extra,
        ["x" in needs, "u" in needs, "weight" in needs, "bias" in needs],
        args.ignore_index,
        args.kind,
        args.sub_centers,
        saved.dtype,
    )
    gradients = {"x": d_x, "u": d_u, "weight": d_weight, "bias": d_bias}
    if not needs.isdisjoint(("score", "target_margin", "scale")):
        gradients |= row_gradients(partials * (share * grad_output).unsqueeze(-1), needs)
    return gradients


def reference_loss(x: Tensor, u: Maybe, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> Tensor:
    """`whole_loss` in plain PyTorch and in float32."""
    if u is not None:
        return reference.head_loss(x.float() @ u.float(), weight.T, args)
    if args.kind in MARGIN_KINDS:
        return reference.head_loss(reference.unit_rows(x.float()), reference.unit_rows(weight.float()), args)
    return reference.head_loss(x, weight, args)


register_derivatives(
    _whole_loss,
    _backward,
    lambda x, u, weight, dtype, keep, args: reference_loss(x, u, weight, dtype, args),
    outputs=("_", "share", "partials", "gradient", "extra"),
)


def whole_loss(x: Tensor, u: Maybe, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> Tensor:
    """Return the loss of checked arguments, with products in `dtype`. Nothing is normalised or cast yet."""
    return _whole_loss(x, u, weight, dtype, _keeps(x, u, weight, args), args)[0]
