"""General-purpose layers that the backbones and the methods' heads share."""

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk


class WeightNormLinear(nn.Module):
    """A linear layer whose weight is `gain · direction / ‖direction‖`, with one scalar gain for the whole matrix.

    `gain` is None while `direction` holds the finished weight. The fused step's optimiser and `fold_weight_norms`
    both put the layer in that state, to spare it the normalisation at every call.
    """

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        initial = nn.Linear(inputs, outputs, bias)
        self.direction = initial.weight
        self.bias = initial.bias
        self.gain = nn.Parameter(initial.weight.detach().norm())

    @property
    def weight(self) -> Tensor:
        """The normalised weight [outputs, inputs]."""
        if self.gain is None:
            return self.direction
        return self.direction * (self.gain / self.direction.norm())

    def forward(self, x: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        return fk.linear(x, self.weight, self.bias)


@torch.no_grad()
def fold_weight_norms(model: nn.Module) -> None:
    """Normalise the weight of every `WeightNormLinear` once and for all, in a model that will not train again."""
    for layer in model.modules():
        if isinstance(layer, WeightNormLinear):
            layer.direction.copy_(layer.weight)
            layer.register_parameter("gain", None)


class Dropout(nn.Dropout):
    """`nn.Dropout` through `fk.dropout`, which is quicker on a CPU, where it takes its masks from a hash."""

    is_hashed = True  # false in a stored run that began with torch's masks, and must go on with them

    def forward(self, x: Tensor) -> Tensor:
        """Zero elements of x at random while training, and scale up the rest."""
        if self.is_hashed:
            return fk.dropout(x, self.p, self.training)
        return super().forward(x)


def film(image: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return `relu(image · (1 + scale) + shift)`, where the scale and the shift come from the question.

    This is feature-wise linear modulation (Perez et al. 2018).
    """
    return torch.addcmul(image + shift, image, scale).relu()
