"""`torchrun --standalone --nproc-per-node N -m bench.sharded`: one process's memory for an ArcFace head in N shards."""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # before there is a group, which it would hold
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fastvqa_kernels as fk

from .measure import DEVICE, peak_bytes

ROWS = 256
WIDTH = 128
CLASSES = 1_000_000


def main() -> None:
    """Measure the peak memory of a forward and backward pass, and print that of the first process."""
    mesh = init_device_mesh(DEVICE, (int(os.environ["WORLD_SIZE"]),))
    tensors = torch.randn(ROWS, WIDTH), torch.randn(CLASSES, WIDTH), torch.randint(CLASSES, (ROWS,))
    x, weight, target = (distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in tensors)
    leaves = x.requires_grad_(), weight.requires_grad_()

    def step() -> None:
        torch.autograd.grad(fk.angular_margin_cross_entropy(x, weight, target, target_margin=0.5, scale=64.0), leaves)

    step()
    peak = peak_bytes(step)
    if mesh.get_rank() == 0 and peak is not None:
        print(f"{mesh.size()} processes: weight {weight.to_local().nbytes / 1e6:.0f} MB, a call {peak / 1e6:.0f} MB")
    mesh._pg_registry.clear()  # as in examples/sharded_arcface.py
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
