"""An ArcFace loss in a plain training loop, on synthetic data."""

import torch
from torch import nn

import fastvqa_kernels as fk

CLASSES = 200
WIDTH = 64

torch.manual_seed(0)
centres = torch.randn(CLASSES, 32)


def sample(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw noisy points around the classes' centres, and return them with their labels."""
    labels = torch.randint(CLASSES, (count,))
    return centres[labels] + 0.5 * torch.randn(count, 32), labels


embed = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, WIDTH))
criterion = fk.AngularMarginLoss(WIDTH, CLASSES, margin=0.3, scale=30)  # it holds the class vectors
optimiser = torch.optim.AdamW([*embed.parameters(), *criterion.parameters()], lr=3e-3)

for _ in range(200):
    inputs, labels = sample(256)
    optimiser.zero_grad()
    criterion(embed(inputs), labels).backward()
    optimiser.step()

with torch.no_grad():
    inputs, labels = sample(2000)
    accuracy = (criterion.logits(embed(inputs)).argmax(1) == labels).float().mean()
print(f"accuracy on synthetic data: {accuracy:.3f}")
