"""What every back end of the attention takes beside the keys, values and query."""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionArgs(NamedTuple):
    counts: Tensor  # [U]
    image: Tensor  # [B]
    seed: Tensor | None  # None without dropout
    dropout: float  # from `noise.checked_dropout`
    backend: str


class ProjectedArgs(NamedTuple):
    """For keys that are made from the values. It ends with the fields of `AttentionArgs`."""

    weight: Tensor  # [H, D]
    bias: Tensor | None
    active: Tensor  # [B, H]: where the query counts; it is 0 elsewhere
    scale: Tensor | None  # [D]
    shift: Tensor | None
    dtype: torch.dtype  # of the keys and the result
    counts: Tensor
    image: Tensor
    seed: Tensor | None
    dropout: float
    backend: str

    @property
    def attention(self) -> AttentionArgs:
        return AttentionArgs(self.counts, self.image, self.seed, self.dropout, self.backend)
