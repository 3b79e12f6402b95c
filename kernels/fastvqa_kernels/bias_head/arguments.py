"""What every back end of the bias head takes beside the features x [B, M]."""

from typing import NamedTuple

from torch import Tensor

RULED_OUT = -1000.0  # the logit of a class that is not possible, as in the code of RMLVQA's authors
Workspace = tuple[Tensor, Tensor, Tensor]  # what a back end keeps for its backward pass; its `new_workspace` says what


class BiasHeadArgs(NamedTuple):
    """The checked arguments of `bias_head_loss`."""

    weight: Tensor  # [C, M]
    bias: Tensor | None  # [C]
    target: Tensor  # [B, K]: each row's labels, with −100 for none
    score: Tensor  # [B, K]: what each label counts for; any value where there is no label
    possible: Tensor  # [G, C], boolean: the classes that are possible in each group
    group: Tensor  # [B]: each row's group, which in RMLVQA is its question type
    temperature: float
    backend: str
