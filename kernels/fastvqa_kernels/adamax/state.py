"""The buffers of the fused optimiser, as its back ends see them.

All N tensors lie in flat buffers, each from the start of a block. Those under weight normalisation come first.
With W = gain·V/‖V‖ and G = dL/dW:

    dL/dgain = G·V / ‖V‖        dL/dV = (gain / ‖V‖)·(G − V·(G·V) / ‖V‖²)

So the norm for clipping follows from G·G, G·V and V·V, and dL/dV is G and V, each times a number.
"""

from typing import NamedTuple

from torch import Tensor

BLOCK = 2048  # elements
EPSILON = 1e-8
FIRST_SCALE, LOWEST_SCALE, HIGHEST_SCALE, GROW_AFTER = 2.0**16, 2.0**-8, 2.0**24, 2000
COUNTERS = ("step", "updates", "streak", "longest_streak", "bad_losses", "clean", "held")


class State(NamedTuple):
    master: Tensor  # [blocks, BLOCK] float32
    mean: Tensor  # the first moment
    second: Tensor  # Adamax's peak, or AdamW's mean square
    working: Tensor  # [blocks, BLOCK] in half precision; in float32, only the normalised blocks
    normalised_blocks: int
    owner: Tensor  # [blocks]: the tensor that each block belongs to
    first_block: Tensor  # [N + 1]
    block_sums: Tensor  # [3, blocks]: G·G, G·V and V·V

    gains: Tensor  # [3, N]: each gain and its two moments
    options: Tensor  # [4, N]: learning rate, weight decay, whether it is normalised, clipping group or −1
    sums: Tensor  # [3, N]: G·G, G·V and V·V
    factors: Tensor  # [6, N]: of G, of V, the step size, what decay keeps, AdamW's correction, whether to update

    counters: Tensor  # [7] int64, as COUNTERS names them
    scale: Tensor  # 0-d: the loss scale
    loss_sum: Tensor  # 0-d float64
    progress: Tensor  # 0-d: the share of the steps that are done
    schedule: Tensor  # [steps]: what each step multiplies the learning rates by

    clip_groups: int
    clip: float  # 0 for none
    adamw: bool
    betas: tuple[float, float]
    loss_scaling: bool
