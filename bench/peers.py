"""Other libraries' fused linear cross-entropies, as functions of (x, weight, target) that give the mean loss.

The calls follow the sources of liger-kernel 0.8.7 and quack-kernels 0.6.5. Each imports its library when it first runs,
so that one which is installed but broken costs only its own figure.
"""

from collections.abc import Callable
from importlib import import_module, metadata

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

from .measure import DEVICE

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
HOPPER = (9, 0)


def is_installed(package: str, since: str = "0") -> bool:
    """Return whether version `since` of a distribution, or a later one, is installed."""
    return any(Version(found.version) >= Version(since) for found in metadata.distributions(name=package))


def liger(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Call Liger's Triton kernel. By default it sums the weight's gradient in the weight's own dtype."""
    return import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy(x, weight, target)


def liger_scaled(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Call Liger's CuTe kernels for Hopper and Blackwell, which give each row's loss."""
    losses = import_module("liger_kernel.ops").LigerFusedLinearScaledCrossEntropyFunction.apply(x, weight, target)
    return losses.sum() / (target != -100).sum()


def liger_hopper(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Call Liger's CuTe kernel of the mean loss, for Hopper alone."""
    module = import_module("liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90")
    return module.LigerFusedLinearCrossEntropySM90Function.apply(x, weight, target)


def quack(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Call quack's chunked loss, which takes its scaled-exp kernels by itself where they apply."""
    return import_module("quack.linear_cross_entropy").chunked_linear_cross_entropy(x, weight, target)


def cut_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Call Apple's cut-cross-entropy, which by default skips small gradients."""
    return import_module("cut_cross_entropy").linear_cross_entropy(x, weight, target)


def linear_losses(rows: int, classes: int) -> dict[str, Loss]:
    """Return the installed losses that take a head of this size on this device, by their names in the results."""
    found: dict[str, Loss] = {}
    if hasattr(F, "linear_cross_entropy"):
        found["F.linear_cross_entropy"] = F.linear_cross_entropy
    if DEVICE != "cuda":
        return found
    capability = torch.cuda.get_device_capability()
    if is_installed("liger-kernel"):
        found["Liger"] = liger
    if is_installed("liger-kernel", "0.8.7") and is_installed("nvidia-cutlass-dsl"):
        if capability in (HOPPER, (10, 0), (10, 3)):
            found["Liger scaled"] = liger_scaled
        if capability == HOPPER and rows % 128 == 0 and classes % 256 == 0:
            found["Liger CuTe"] = liger_hopper
    if is_installed("quack-kernels") and capability >= HOPPER and rows % 8 == 0 and classes % 8 == 0:
        found["quack"] = quack
    if is_installed("cut-cross-entropy"):
        found["cut-cross-entropy"] = cut_cross_entropy
    return found
