"""What every back end of the attention takes beside the keys, values and query."""

from typing import NamedTuple

from torch import Tensor

DROPOUT_STEPS = 2**24


class AttentionArgs(NamedTuple):
    counts: Tensor  # [U]
    image: Tensor  # [B]
    seed: Tensor | None  # None without dropout
    dropout: float  # a multiple of 1 / DROPOUT_STEPS, which float32 holds exactly, so back ends drop the same units
    backend: str
