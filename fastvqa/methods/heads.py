"""The layers between a backbone's output and the logits."""

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.models.layers import Dropout, WeightNormLinear


def hidden_layer(width: int, dropout: float) -> nn.Sequential:
    """Return the first half of UpDn's classifier, which doubles the width."""
    return nn.Sequential(WeightNormLinear(width, 2 * width), nn.ReLU(), Dropout(dropout))


class Linear(nn.Linear):
    """nn.Linear through `fk.linear`, which aligns the product on a GPU whatever the number of answers."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits [B, C] of x [B, width]."""
        return fk.linear(x, self.weight, self.bias)


def classifier(kind: str, width: int, classes: int, dropout: float) -> tuple[nn.Module, nn.Module]:
    """Return a classifier in two pieces: the layers before the last, and the last, which gives the logits.

    `kind` is a value of --classifier: "linear" is one plain layer, "shallow" is dropout and a weight-normalised layer,
    and "mlp" is UpDn's two layers.
    """
    if kind == "linear":
        return nn.Sequential(), Linear(width, classes)
    if kind == "shallow":
        return Dropout(dropout), WeightNormLinear(width, classes)
    return hidden_layer(width, dropout), WeightNormLinear(2 * width, classes)


class CosineHead(nn.Module):
    """A last layer that learns one direction for each answer. Given unit vectors, it returns their cosines."""

    bias = None  # every head has `weight` and `bias`, as nn.Linear does

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.direction = nn.Parameter(nn.init.xavier_uniform_(torch.empty(classes, width)))

    @property
    def weight(self) -> Tensor:
        """The directions [C, width], each of length 1."""
        return fk.unit_rows(self.direction)

    def forward(self, unit: Tensor) -> Tensor:
        """Return the cosines [B, C] of these unit vectors [B, width]."""
        return fk.linear(unit, self.weight)
