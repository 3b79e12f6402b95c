"""ArcFace with its classes shared out among the processes, on synthetic data.

torchrun --standalone --nproc-per-node 2 sharded_arcface.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after the mesh is made, as an optimiser would, it holds the process group
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fastvqa_kernels as fk

CLASSES = 1001
WIDTH = 64
BATCH = 512

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

torch.manual_seed(0)
centres = torch.randn(CLASSES, 32).to(device)
embed = DistributedDataParallel(nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, WIDTH)).to(device))
criterion = fk.AngularMarginLoss(WIDTH, CLASSES, margin=0.3, scale=30)
criterion.weight = nn.Parameter(distribute_tensor(criterion.weight, mesh, [Shard(0)]))
# One step of an optimiser does not take tensors and DTensors together, so each kind has its own group.
optimiser = torch.optim.AdamW([{"params": embed.parameters()}, {"params": criterion.parameters()}], lr=1e-2)


def sample(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw noisy points around the classes' centres, and return them with their labels."""
    labels = torch.randint(CLASSES, (count,), device=device)
    return centres[labels] + 0.5 * torch.randn(count, 32, device=device), labels


torch.manual_seed(1 + mesh.get_rank())  # each process has rows of its own
for _ in range(100):
    inputs, labels = sample(BATCH // mesh.size())
    optimiser.zero_grad()
    criterion(embed(inputs), labels).backward()
    optimiser.step()

with torch.no_grad():
    inputs, labels = sample(2000)
    accuracy = (criterion.logits(embed(inputs)).argmax(1) == labels).float().mean()
if mesh.get_rank() == 0:
    print(f"this process holds {len(criterion.weight.to_local())} of {CLASSES} classes")
    print(f"accuracy on synthetic data: {accuracy:.3f}")

# On a CPU, a process group that is still held when Python exits can abort the process.
del embed
mesh._pg_registry.clear()
dist.destroy_process_group()
