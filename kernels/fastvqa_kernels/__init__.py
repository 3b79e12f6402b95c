"""Fused PyTorch operators for classification heads, margin losses, low-rank heads and χ² reweighting.

Import the package as `fk`. An operator runs on C++ kernels on a CPU, on Triton kernels on a GPU, and otherwise in
plain PyTorch. `backend` forces one of those. docs/operators.md is the guide.
"""

from ._core.backends import BackendError, backend, backend_for, compile_ahead, forced_backend
from ._core.comparison import gradient_errors
from ._core.products import cpu_has_bf16, linear
from .adamax.fused import FusedOptimiser, Weight
from .adamax.op import adamax_step_
from .attention.op import region_attention
from .attention.projected import projected_attention
from .bias_head.op import bias_head_loss
from .chi2.kl import kl_dro_loss
from .chi2.op import Chi2DROLoss, chi2_dro_loss, chi2_dro_weights, chi2_project
from .cross_entropy.op import LinearCrossEntropyLoss, linear_binary_cross_entropy, linear_cross_entropy
from .frozen.op import FrozenLinear, cpu_prefers_int8, self_attention
from .gru.op import prefix_gru
from .hashed_dropout.op import dropout
from .lowrank.module import LowRankHead, lowrank_factor
from .lowrank.op import lowrank_cross_entropy, lowrank_ensemble_softmax, lowrank_predict, lowrank_softmax
from .margin.logits import angular_margin_logits
from .margin.module import AngularMarginLoss
from .margin.op import angular_margin_cross_entropy
from .margin.reference import unit_rows
from .scoring.op import log_odds, mixed_log_softmax, row_max, softmax_moments
from .supcon.op import supcon_loss

__all__ = [
    "AngularMarginLoss",
    "BackendError",
    "Chi2DROLoss",
    "FrozenLinear",
    "FusedOptimiser",
    "LinearCrossEntropyLoss",
    "LowRankHead",
    "Weight",
    "adamax_step_",
    "angular_margin_cross_entropy",
    "angular_margin_logits",
    "backend",
    "backend_for",
    "bias_head_loss",
    "chi2_dro_loss",
    "chi2_dro_weights",
    "chi2_project",
    "compile_ahead",
    "cpu_has_bf16",
    "cpu_prefers_int8",
    "dropout",
    "forced_backend",
    "gradient_errors",
    "kl_dro_loss",
    "linear",
    "linear_binary_cross_entropy",
    "linear_cross_entropy",
    "log_odds",
    "lowrank_cross_entropy",
    "lowrank_ensemble_softmax",
    "lowrank_factor",
    "lowrank_predict",
    "lowrank_softmax",
    "mixed_log_softmax",
    "prefix_gru",
    "projected_attention",
    "region_attention",
    "row_max",
    "self_attention",
    "softmax_moments",
    "supcon_loss",
    "unit_rows",
]
