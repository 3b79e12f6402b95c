"""What every back end of the attention takes, beside the keys, the values and the query.

There are B questions about U images. An image has up to K regions, each with H key units and D value features.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionArgs(NamedTuple):
    """The checked arguments of `region_attention`."""

    counts: Tensor  # [U]: each image's number of real regions
    image: Tensor  # [B]: the image that each question asks about
    seed: Tensor | None  # 0-d; None without dropout
    dropout: float  # the probability, as `noise.checked_dropout` rounds it
    backend: str


class ProjectedArgs(NamedTuple):
    """The checked arguments of `projected_attention`, whose keys are linear(values·scale + shift, weight, bias).

    It ends with the fields of `AttentionArgs`, since an operator's record cannot hold another record.
    """

    weight: Tensor  # [H, D]
    bias: Tensor | None  # [H]
    active: Tensor  # [B, H]: true where the query passed its ReLU; elsewhere the query is 0
    scale: Tensor | None  # [D]
    shift: Tensor | None  # [D]
    dtype: torch.dtype  # of the keys and the result
    counts: Tensor
    image: Tensor
    seed: Tensor | None
    dropout: float
    backend: str

    @property
    def attention(self) -> AttentionArgs:
        """The fields that `region_attention` takes."""
        return AttentionArgs(self.counts, self.image, self.seed, self.dropout, self.backend)
