"""The buffers of the fused optimiser, as its back ends see them.

All N parameters lie in flat buffers that are divided into blocks, and each parameter starts a new block. Those under
weight normalisation come first. The "master" buffer holds the parameters in float32, and the "working" buffer holds
the weights that the model computes with.

Under weight normalisation the working weight is W = gain·V/‖V‖, where V is the parameter. With G = dL/dW:

    dL/dgain = G·V / ‖V‖        dL/dV = (gain / ‖V‖)·(G − V·(G·V) / ‖V‖²)

So the norm for clipping follows from the dot products G·G, G·V and V·V, and dL/dV is a·G + b·V for two numbers a and b.
A step therefore has three parts: take the dot products, choose each parameter's "factors" (a, b, the step size and so
on), and apply the factors.
"""

from typing import NamedTuple

from torch import Tensor

BLOCK = 2048  # elements
EPSILON = 1e-8

# The loss scale is halved by a skipped step, and doubled by GROWTH_INTERVAL updates in a row.
INITIAL_SCALE = 2.0**16
MIN_SCALE = 2.0**-8
MAX_SCALE = 2.0**24
GROWTH_INTERVAL = 2000

# These names are keys of stored checkpoints. The C++ and Triton kernels rely on their order.
COUNTERS = (
    "step",  # steps so far, skipped ones included
    "updates",  # steps that were not skipped
    "streak",  # how many of the latest steps were skipped in a row
    "longest_streak",  # the most that "streak" has been
    "bad_losses",  # how many of the latest steps in a row had a loss that was not finite
    "clean",  # updates since the last skipped step; counted only with loss scaling
    "held",  # set by the caller; while it is not 0, every step is skipped
)

# The rows of `State.block_sums` and `State.sums`.
G_DOT_G = 0
G_DOT_V = 1
V_DOT_V = 2

# The rows of `State.options`.
LEARNING_RATE = 0
WEIGHT_DECAY = 1
IS_NORMALISED = 2  # 1 or 0
CLIP_GROUP = 3  # −1 for a parameter that is not clipped

# The rows of `State.factors`.
G_FACTOR = 0  # a in a·G + b·V, with unscaling and clipping folded in
V_FACTOR = 1  # b
STEP_SIZE = 2  # the learning rate over 1 − β₁ᵗ
DECAY_FACTOR = 3  # 1 − learning rate·weight decay
BIAS_CORRECTION = 4  # AdamW's 1 / √(1 − β₂ᵗ)
SHOULD_UPDATE = 5  # 1, or 0 to skip the step


class State(NamedTuple):
    """Everything that a step reads and writes. Tensors are float32 unless noted."""

    master: Tensor  # [blocks, BLOCK]: the parameters
    first_moment: Tensor  # [blocks, BLOCK]
    second_moment: Tensor  # [blocks, BLOCK]: Adamax's infinity norm, or AdamW's mean square
    working: Tensor  # [blocks, BLOCK] in half precision; in float32, only the normalised blocks
    normalised_blocks: int  # how many blocks are under weight normalisation
    owner: Tensor  # [blocks] int64: the parameter that each block belongs to
    first_block: Tensor  # [N + 1] int64: each parameter's first block, and then the number of blocks
    block_sums: Tensor  # [3, blocks]: each block's dot products

    gains: Tensor  # [3, N]: each parameter's gain, and the gain's two moments
    options: Tensor  # [4, N]
    sums: Tensor  # [3, N]: each parameter's dot products
    factors: Tensor  # [6, N]

    counters: Tensor  # [7] int64, in the order of COUNTERS
    scale: Tensor  # 0-d: the loss scale
    loss_sum: Tensor  # 0-d float64: the sum of the losses of the steps that were not skipped
    progress: Tensor  # 0-d: the fraction of the schedule that is done
    schedule: Tensor  # [steps]: what each step multiplies the learning rates by

    clip_groups: int  # how many groups of parameters are clipped, each by its own norm
    clip: float  # the largest norm of a group's gradient, or 0 for no clipping
    adamw: bool  # False for Adamax
    betas: tuple[float, float]
    loss_scaling: bool
