"""What every back end of the bias head takes beside x."""

from typing import NamedTuple

from torch import Tensor

RULED_OUT = -1000.0  # the logit of a class that is not possible, as in the code of RMLVQA's authors
Workspace = tuple[Tensor, Tensor, Tensor]  # what a back end keeps for its backward pass


class BiasHeadArgs(NamedTuple):
    weight: Tensor  # [C, M]
    bias: Tensor | None  # [C]
    target: Tensor  # [B, K]
    score: Tensor  # [B, K]; any value where there is no label
    possible: Tensor  # [G, C]
    group: Tensor  # [B]
    temperature: float
    backend: str
