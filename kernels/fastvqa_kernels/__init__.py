"""Fused PyTorch operators for classification heads, margin losses, low-rank heads and χ² reweighting.

Import the package as `fk`. The operators work with autograd, autocast, `torch.func` and
`torch.compile(fullgraph=True)`, and the heads also with DTensors and `torch.export`. In shapes, B is the batch, M the
width, C the number of classes, K of labels in a row, R the rank and E the number of members.

**Labels.** A loss takes `x` with any leading axes, such as [B, M] or [B, T, M], and one of three kinds of `target`:

- One integer for each row. −100 means no label. If no row has one, the mean is 0, where `F.cross_entropy` gives NaN.
- K integers for each row, with a `score` for each. The row's loss is `−Σ score · log softmax(logits)[target]`. This is
  the fast way to do mixup: stack the two labels, with the scores λ and 1 − λ.
- Floating-point probabilities [..., C], as in `F.cross_entropy`. Except in a small call on a CPU, these run in plain
  PyTorch. A sharded head refuses them.

A one-hot target of integers is refused, since it would be read as C labels. That goes by its shape, so never pass one
with fewer columns. A class that is out of range raises an error on a CPU, and fails a device assertion on a GPU.

**Derivatives.** An argument that requires a gradient gets one, or the call is refused. The kernels compute first
derivatives. Second derivatives, batched gradients, forward mode and `torch.func` are exact too, but run in plain
PyTorch, with its speed and memory. Take a second derivative outside `torch.compile`.

**Dtypes.** Inputs may be float32, bfloat16 or float16, with any strides. Products use autocast's dtype, or else that of
the inputs. Sums, probabilities and losses are float32. A CPU multiplies in float32 any half precision that it lacks.
Inputs in float64 run in plain PyTorch. The C++ kernels give 0 for a probability below e⁻⁸⁰.

**Back ends.** The tensors' device decides, unless `backend` or the variable `FASTVQA_BACKEND` forces one.

- `cpu`: C++ for AVX-512, AVX2, SSE2 and NEON. It takes the widest that the processor has, unless `FASTVQA_SIMD` names
  another. Products for AMX and Apple's matrix units go to torch's libraries. NEON has run only under emulation.
- `triton`: for CUDA tensors whose axes have under 2³¹ entries. **It has never run on a GPU.** Before sm_80, as on a T4,
  every product goes to cuBLAS, and `prefix_gru` runs in plain PyTorch. Each kernel compiles at its first launch, into
  Triton's cache. A new batch size seldom compiles again.
- `cuda`: for χ² alone, and only on request. **It has never run on a GPU.**
- `reference`: plain PyTorch. The operators fall back to it, with a warning, where the kernels cannot be built.

`python -m fastvqa_kernels.check` compares each usable back end with `reference`, and exits with 1 on a mismatch, or if
the kernels cannot run.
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
