"""What a row kernel needs to turn the head's product into a loss."""

from typing import NamedTuple

from torch import Tensor

KINDS = {"plain": 0, "arc": 1, "cos": 2}


class LossArgs(NamedTuple):
    target: Tensor  # [B, K]
    score: Tensor  # [B, K]
    table: Tensor | None  # [G, C]: the bias of a plain head, otherwise the class margins
    group: Tensor | None = None  # [B]
    target_margin: Tensor | None = None  # [B, K]
    blend: Tensor | None = None  # 0-d
    seed: Tensor | None = None  # 0-d
    kind: int = 0
    scale: float = 1.0
    noise_std: float = 0.0
    smoothing: float = 0.0

    def part(self, rows: slice) -> "LossArgs":
        return self._replace(
            target=self.target[rows],
            score=self.score[rows],
            group=None if self.group is None else self.group[rows],
            target_margin=None if self.target_margin is None else self.target_margin[rows],
        )
