"""Compares a finished model's outputs on the fused kernels with plain PyTorch's, before any answer is given."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.engine.device import allows_low_precision_matmul, plain_pytorch, uses_cudnn
from fastvqa.methods.model import VQAModel
from fastvqa.utils.console import warn
from fastvqa.utils.errors import one_line

# The largest relative errors that pass.
_FLOAT32_LIMIT = 1e-3
_TF32_LIMIT = 5e-2
# Comparisons take turns. Each turns cuDNN off for all threads, which would hide a fault of cuDNN from another.
_comparison_lock = threading.Lock()


class KernelCheck:
    """Chooses between the kernels and plain PyTorch for one model. Several threads may share it.

    It compares the caller's own questions, since random inputs can saturate a model and so hide a fault. Kernels are
    chosen by the batch's size, so it compares again whenever that size reaches another power of two.

    Args:
        model: The model that will answer.
        checks_cpu: Whether to compare on a CPU too. By default, only a GPU's kernels are checked.
    """

    def __init__(self, model: VQAModel, checks_cpu: bool = False) -> None:
        self.model = model
        self._checks_cpu = checks_cpu
        self._has_failed = False
        self._passed_sizes: set[int] = set()  # the bit lengths of the batch sizes that have passed

    def forget_passes(self) -> None:
        """Have the model compared again, after a change to its layers."""
        self._passed_sizes = set()

    def context(self, rows: int, make_batch: Callable[[], Batch]) -> AbstractContextManager[None]:
        """Return the context in which to run the model: plain PyTorch, if its kernels have ever failed a comparison.

        Args:
            rows: The number of questions in the caller's first batch.
            make_batch: Returns that batch. It is called only if a comparison is due.
        """
        is_checked_device = self._checks_cpu or self.model.device.type == "cuda"
        if not is_checked_device or fk.backend_for(self.model.counts) == "reference" or not rows:
            return nullcontext()
        with _comparison_lock:
            if not self._has_failed and rows.bit_length() not in self._passed_sizes:
                fault = find_fault(self.model, make_batch())
                if fault:
                    self._reject(fault)
                else:
                    self._passed_sizes.add(rows.bit_length())
        return plain_pytorch() if self._has_failed else nullcontext()

    def _reject(self, fault: str) -> None:
        """Give up the kernels for good, or raise if the user has forced them."""
        backend = fk.backend_for(self.model.counts)
        if fk.forced_backend():
            raise fk.BackendError(f"the forced {backend} back end is unusable for this model: {fault}")
        warn(f"the {backend} back end is not used, since {fault}. Answering with slower plain PyTorch instead")
        self._has_failed = True


@torch.no_grad()
def find_fault(model: VQAModel, batch: Batch) -> str | None:
    """Say how the model's results on this batch differ from plain PyTorch's, or return None if they agree."""
    model.eval()
    with plain_pytorch():
        expected_features = model.encode(batch)
        expected_probabilities = _probabilities(model, expected_features)
    try:
        features = model.encode(batch)
        probabilities = _probabilities(model, expected_features)  # so that the backbone's rounding does not count twice
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as cause:  # compilers, drivers and libraries each raise their own
        return f"it cannot run here: {one_line(cause)}"

    head_limit = _TF32_LIMIT if allows_low_precision_matmul(model.device) else _FLOAT32_LIMIT
    backbone_limit = _TF32_LIMIT if uses_cudnn(model, model.device) else head_limit
    error = _largest_error(features, expected_features)
    if error > backbone_limit:
        return f"its features differ from plain PyTorch's by {error:.1e}"
    error = _largest_error(probabilities, expected_probabilities)
    if error > head_limit:
        return f"its probabilities differ from plain PyTorch's by {error:.1e}"
    return None


def _probabilities(model: VQAModel, features: Sequence[Tensor]) -> list[Tensor]:
    """Return the model's probabilities, and then each head's, which a calibration may read."""
    outputs = model.outputs(features)
    return [outputs.log_p.exp(), *(logits.softmax(-1) for logits in outputs.heads)]


def _largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative error of any tensor. What plain PyTorch leaves non-finite is no kernel's fault."""
    errors = []
    for ours, plain in zip(found, expected, strict=True):
        is_finite = plain.isfinite()
        distance = (ours - plain).where(is_finite, 0).norm()
        size = plain.where(is_finite, 0).norm().clamp_min(1e-12)
        errors.append((distance / size).nan_to_num(torch.inf).item())
    return max(errors)
