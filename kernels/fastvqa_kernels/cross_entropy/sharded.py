"""A head's loss on DTensors, with the classes sharded among the processes.

Shard the weight and the bias with `Shard(0)`, or a low-rank `v` with `Shard(1)`. A weight in another placement is first
moved to such shards. Shards may be uneven or empty, but must have the sizes that `torch.chunk` gives. Keep
`class_weight` and `class_margin` as plain tensors. Labels count over all classes. `x` may be either of these:

- A DTensor: one batch for all processes, as in tensor parallelism. The loss is that of the whole batch, as a DTensor.
  The labels are DTensors too, or hold the whole batch. The call compiles with `fullgraph=True`.
- A plain tensor: this process's own rows, as in data parallelism. The loss is that of these rows, and the head's
  parameters get the mean gradient over the processes. The host waits once to learn the other batches' sizes.

What the processes exchange does not grow with the classes. A second derivative raises an error.

Under FSDP2, `AngularMarginLoss` and `LowRankHead` can be units of their own. Give a learned scale or margin the shape
[1], since FSDP2 takes no 0-d parameter. If a language model's `lm_head` is such a unit, pass its weight to the loss
without calling the layer, and it is never gathered.

PyTorch 2.14's gloo back end has a data race in a DTensor's all-gather. So the first call with a DTensor switches that
operator to a safe equivalent, for CPU tensors in the whole process.

Implementation:

Each process takes the whole batch against its own classes. They gather a few numbers for each row, and each then
finishes the loss, as split.py describes. The backward pass sums x's gradient over the processes.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._core.gloo import avoid_all_gather_race
from . import reference, split
from .rows import LossArgs


def _on_mesh(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """Return a plain tensor as a replicated DTensor, and a DTensor as it is, once its mesh is checked."""
    if not isinstance(tensor, DTensor):
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(f"x, weight and bias must be on one device mesh, got {mesh} and {tensor.device_mesh}")
    return tensor


def _own_part(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return this process's part of the first axis. A tensor that is sharded in that way already is not moved."""
    return _on_mesh(tensor, mesh).redistribute(mesh, [Shard(0)] * mesh.ndim).to_local()


def _with_summed_gradient(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return a tensor that is the same on all processes as it is, with its gradient summed over them."""
    return _on_mesh(tensor, mesh).to_local(grad_placements=[Partial()] * mesh.ndim)


def _gather(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return every process's tensor, stacked. Whatever is computed from the result must be the same on all of them."""
    return DTensor.from_local(tensor[None].contiguous(), mesh, [Shard(0)] * mesh.ndim).full_tensor()


def _chunk_bounds(start: int, stop: int, count: int) -> list[tuple[int, int]]:
    """Divide the rows from `start` to `stop` into `count` parts, as torch.chunk would. The last may be empty."""
    size = (stop - start + count - 1) // count
    return [(min(start + i * size, stop), min(start + (i + 1) * size, stop)) for i in range(count)]


def _describe_shard(all_rows: int, own_rows: int, centers: int, mesh: DeviceMesh) -> split.Shard:
    """Work out which of the weight's rows each process holds, and check this process's number of them."""
    bounds = [(0, all_rows)]  # each process's first row, and the row after its last
    own_index = 0
    for axis in range(mesh.ndim):  # each axis of the mesh divides the rows further
        count = mesh.size(axis)
        bounds = [part for start, stop in bounds for part in _chunk_bounds(start, stop, count)]
        own_index = own_index * count + mesh.get_local_rank(axis)
    first_row, stop_row = bounds[own_index]
    # DTensor.from_local takes any sizes, and the labels would then meet the wrong classes.
    if own_rows != stop_row - first_row:
        raise ValueError(
            f"weight must be sharded as torch.chunk cuts it: of its {all_rows} rows this process should hold "
            f"{stop_row - first_row}, but holds {own_rows}"
        )
    boundary_classes = {start // centers for start, _ in bounds if start % centers}
    return split.Shard(
        all_rows,
        first_row,
        boundary_classes=tuple(sorted(boundary_classes)),
        with_summed_gradient=partial(_with_summed_gradient, mesh=mesh),
        gather=partial(_gather, mesh=mesh),
    )


def _shared_batch_losses(x: Tensor, weight: Tensor, args: LossArgs, mesh: DeviceMesh, noise_rows: int) -> Tensor:
    """Return each row's loss, for a batch x [B, M] that is the same on every process."""
    if args.bias is not None:
        args = args._replace(bias=_own_part(args.bias, mesh).contiguous())
    if args.seed is not None:  # each process may have drawn its own, so all take the first one's
        args = args._replace(seed=_gather(args.seed, mesh)[0])
    own_weight = _own_part(weight, mesh)
    shard = _describe_shard(weight.shape[0], own_weight.shape[0], args.sub_centers, mesh)
    return split.row_losses(x, own_weight, args, shard, noise_rows)


class _ScaleGradient(torch.autograd.Function):
    """The identity, whose backward pass multiplies the gradient by `factor` and refuses to be differentiated."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # DTensor would silently drop a part of the second derivative
            raise NotImplementedError("a loss on DTensors cannot be differentiated twice")
        return grad_output * ctx.factor, None


def _join_batches(tensor: Tensor | None, shape: tuple[int, ...], fill: int, mesh: DeviceMesh) -> Any:
    """Pad each process's tensor to `shape` with `fill`, and return them all joined along the first axis."""
    if tensor is None:
        return None
    if tensor.requires_grad:  # it belongs to one process, so this undoes the mean that `_own_batch_losses` takes
        tensor = _ScaleGradient.apply(tensor, mesh.size())
    padding = []
    for size, full_size in zip(reversed(tensor.shape), reversed(shape), strict=True):  # F.pad starts at the last axis
        padding += [0, full_size - size]
    return _gather(F.pad(tensor, padding, value=fill), mesh).flatten(0, 1)


@torch.compiler.disable  # it reads the other batches' sizes
def _own_batch_losses(x: Tensor, weight: Tensor, args: LossArgs, mesh: DeviceMesh) -> Tensor:
    """Return each row's loss, for a batch x [B, M] of this process's own.

    As under FSDP, the parameters get the mean of the processes' gradients.
    """
    target_shapes = _gather(args.target.new_tensor(args.target.shape), mesh)
    max_rows, max_labels = target_shapes.amax(0).tolist()
    label_shape = (max_rows, max_labels)
    joined_args = args._replace(
        target=_join_batches(args.target, label_shape, args.ignore_index, mesh),
        score=_join_batches(args.score, label_shape, 0, mesh),
        target_margin=_join_batches(args.target_margin, label_shape, 0, mesh),
        group=_join_batches(args.group, (max_rows,), 0, mesh),
    )
    joined_x = _join_batches(x, (max_rows, x.shape[1]), 0, mesh)
    losses = _shared_batch_losses(joined_x, weight, joined_args, mesh, noise_rows=max_rows)
    losses = _ScaleGradient.apply(losses, 1 / mesh.size())
    return _own_part(losses, mesh)[: x.shape[0]]


def _loss_placement(placement: Placement, leading_axes: int, reduction: str) -> Placement:
    """Return the loss's placement, given x's: the rows' losses are sharded as the rows are, and all else replicated."""
    if reduction == "none" and type(placement) is Shard and placement.dim < leading_axes:
        return placement
    return Replicate()


def sharded_loss(x: Tensor, rows: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of a head whose x, weight or bias is a DTensor. It is a DTensor if x is.

    Args:
        x: The caller's input, [..., M].
        rows: The head's input for all of x's rows, as a plain tensor [B, M].
        weight: The head's weight, [C, M].
        args: The labels and the options, of which only the bias may be a DTensor.
    """
    avoid_all_gather_race()
    mesh = next(tensor.device_mesh for tensor in (weight, x, args.bias) if isinstance(tensor, DTensor))
    leading = x.shape[:-1]
    if not isinstance(x, DTensor):
        losses = _own_batch_losses(rows, weight, args, mesh)
        return reference.reduce_rows(losses.view(leading), args)
    placements = [_loss_placement(of_x, len(leading), args.reduction) for of_x in _on_mesh(x, mesh).placements]
    losses = _shared_batch_losses(rows, weight, args, mesh, noise_rows=rows.shape[0])
    losses = _ScaleGradient.apply(losses, 1.0)  # only to refuse a second derivative
    loss = reference.reduce_rows(losses.view(leading), args)
    return _on_mesh(loss, mesh).redistribute(mesh, placements)
