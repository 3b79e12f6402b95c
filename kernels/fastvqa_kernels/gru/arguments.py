"""What every back end of the GRU takes beside the words [B, T]."""

from typing import NamedTuple

import torch
from torch import Tensor

PARAMETERS = ("embedding", "weight_ih", "weight_hh", "bias_ih", "bias_hh")
Workspace = tuple[Tensor, Tensor, Tensor]  # what a back end keeps for its backward pass; its `new_workspace` says what


class GRUArgs(NamedTuple):
    """The checked arguments of `prefix_gru`."""

    embedding: Tensor  # [V, E]
    weight_ih: Tensor  # [3H, E], for the reset, update and new gates in turn
    weight_hh: Tensor  # [3H, H]
    bias_ih: Tensor  # [3H]
    bias_hh: Tensor  # [3H]
    capacity: int  # the most words that the batch may have, at most B·T
    dtype: torch.dtype  # of the products
    backend: str

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        """The tensors that get a gradient, in the order of `PARAMETERS`."""
        return self.embedding, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
