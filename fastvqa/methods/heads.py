"""The layers between a backbone's output and the logits."""

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.models.layers import Dropout, WeightNormLinear


def hidden_layer(width: int, dropout: float) -> nn.Sequential:
    """The first half of UpDn's classifier. It doubles the width."""
    return nn.Sequential(WeightNormLinear(width, 2 * width), nn.ReLU(), Dropout(dropout))


class Linear(nn.Linear):
    """nn.Linear through `fk.linear`, which aligns the product on a GPU whatever the number of answers."""

    def forward(self, x: Tensor) -> Tensor:
        return fk.linear(x, self.weight, self.bias)


def classifier(kind: str, width: int, classes: int, dropout: float) -> tuple[nn.Module, nn.Module]:
    """What comes before the last layer, and that layer. `kind` is a value of --classifier."""
    if kind == "linear":
        return nn.Sequential(), Linear(width, classes)
    if kind == "shallow":
        return Dropout(dropout), WeightNormLinear(width, classes)
    return hidden_layer(width, dropout), WeightNormLinear(2 * width, classes)


class CosineHead(nn.Module):
    """One direction for each answer. Given unit vectors, it returns cosines."""

    bias = None

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.direction = nn.Parameter(nn.init.xavier_uniform_(torch.empty(classes, width)))

    @property
    def weight(self) -> Tensor:
        return fk.unit_rows(self.direction)

    def forward(self, unit: Tensor) -> Tensor:
        return fk.linear(unit, self.weight)
