"""The head loss on DTensors. Each process takes the whole batch against its own classes.

They gather a few numbers for each row, and each then finishes the loss. The backward pass sums x's gradient.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor import Shard as Along

from . import reference, split
from .rows import LossArgs


def _replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    if not isinstance(tensor, DTensor):
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(f"x, weight and bias must be on one device mesh, got {mesh} and {tensor.device_mesh}")
    return tensor


def _own_part(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """This process's part of the first axis. A tensor that is sharded so already is not moved."""
    return _replicated(tensor, mesh).redistribute(mesh, [Along(0)] * mesh.ndim).to_local()


def _share(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return _replicated(tensor, mesh).to_local(grad_placements=[Partial()] * mesh.ndim)


def _gather(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Every process's tensor, stacked. Whatever follows must be the same on all of them."""
    return DTensor.from_local(tensor[None].contiguous(), mesh, [Along(0)] * mesh.ndim).full_tensor()


def _shard(all_rows: int, own_rows: int, centers: int, mesh: DeviceMesh) -> split.Shard:
    """Each axis of the mesh cuts the rows further, as torch.chunk does."""
    spans, place = [(0, all_rows)], 0
    for axis in range(mesh.ndim):
        count, cut = mesh.size(axis), []
        for start, stop in spans:
            size = -((start - stop) // count)
            cut += [(min(start + i * size, stop), min(start + (i + 1) * size, stop)) for i in range(count)]
        spans, place = cut, place * count + mesh.get_local_rank(axis)
    first_row, stop = spans[place]
    if own_rows != stop - first_row:  # DTensor.from_local takes any sizes, and the labels would meet the wrong classes
        raise ValueError(
            f"weight must be sharded as torch.chunk cuts it: of its {all_rows} rows this process should hold "
            f"{stop - first_row}, but holds {own_rows}"
        )
    cut_classes = tuple(sorted({start // centers for start, _ in spans if start % centers}))
    return split.Shard(all_rows, first_row, cut_classes, partial(_share, mesh=mesh), partial(_gather, mesh=mesh))


def _row_losses(x: Tensor, weight: Tensor, args: LossArgs, mesh: DeviceMesh, noise_rows: int) -> Tensor:
    """For a batch that is the same on every process."""
    bias = None if args.bias is None else _own_part(args.bias, mesh).contiguous()
    seed = None if args.seed is None else _gather(args.seed, mesh)[0]  # each may have drawn its own
    own = _own_part(weight, mesh)
    shard = _shard(weight.shape[0], own.shape[0], args.sub_centers, mesh)
    return split.row_losses(x, own, args._replace(bias=bias, seed=seed), shard, noise_rows)


class _ScaleGradient(torch.autograd.Function):
    """The tensor as it is, with a first derivative of `factor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # DTensor would drop a part of the second derivative without a word
            raise NotImplementedError("a loss on DTensors cannot be differentiated twice")
        return grad_output * ctx.factor, None


@torch.compiler.disable  # it reads the other batches' sizes
def _own_row_losses(x: Tensor, weight: Tensor, args: LossArgs, mesh: DeviceMesh) -> Tensor:
    """For a batch of this process's own. As under FSDP, the parameters get the mean of the processes' gradients."""
    rows, labels = _gather(args.target.new_tensor(args.target.shape), mesh).amax(0).tolist()

    def joined(tensor: Tensor | None, fill: int, *columns: int) -> Any:
        if tensor is None:
            return None
        if tensor.requires_grad:
            tensor = _ScaleGradient.apply(tensor, mesh.size())
        room = [side for size, full in zip(tensor.shape, (rows, *columns), strict=True) for side in (full - size, 0)]
        return _gather(F.pad(tensor, room[::-1], value=fill), mesh).flatten(0, 1)

    everyone = args._replace(
        target=joined(args.target, args.ignore_index, labels),
        score=joined(args.score, 0, labels),
        target_margin=joined(args.target_margin, 0, labels),
        group=joined(args.group, 0),
    )
    losses = _row_losses(joined(x, 0, x.shape[1]), weight, everyone, mesh, rows)
    return _own_part(_ScaleGradient.apply(losses, 1 / mesh.size()), mesh)[: x.shape[0]]


def sharded_loss(batch: Tensor, x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """`batch` is the caller's x. `x` has its rows as a tensor [B, M], and `args` has no DTensor but the bias."""
    mesh = next(tensor.device_mesh for tensor in (weight, batch, args.bias) if isinstance(tensor, DTensor))
    leading = batch.shape[:-1]
    if not isinstance(batch, DTensor):
        return reference.reduce_rows(_own_row_losses(x, weight, args, mesh).view(leading), args)
    placements: list[Placement] = [
        place if args.reduction == "none" and type(place) is Along and place.dim < len(leading) else Replicate()
        for place in _replicated(batch, mesh).placements
    ]
    losses = _ScaleGradient.apply(_row_losses(x, weight, args, mesh, x.shape[0]), 1.0).view(leading)
    return _replicated(reference.reduce_rows(losses, args), mesh).redistribute(mesh, placements)
