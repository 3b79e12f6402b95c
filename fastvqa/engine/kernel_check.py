"""Holds a finished model's answers on a GPU to those of plain PyTorch, before any is used."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.engine.device import allows_low_precision_matmul, plain_pytorch, uses_cudnn
from fastvqa.methods.model import VQAModel
from fastvqa.utils.console import log
from fastvqa.utils.errors import one_line

# The largest relative errors.
_FLOAT32_LIMIT = 1e-3
_TF32_LIMIT = 5e-2
_one_at_a_time = threading.Lock()  # a comparison turns cuDNN off for all threads, which would hide it from another


class KernelCheck:
    """Chooses between the GPU's kernels and plain PyTorch for one model. Several threads may share it.

    It compares the caller's own questions, since random inputs can saturate a model and so hide a fault. Kernels are
    chosen by the batch's size, so there is one comparison for each power of two of a call's first batch.
    """

    def __init__(self, model: VQAModel, checks_cpu: bool = False) -> None:
        self.model = model
        self._checks_cpu = checks_cpu
        self._has_failed = False
        self._passed_sizes: set[int] = set()

    def forget_passes(self) -> None:
        """Has the model compared again, after a change to its layers."""
        self._passed_sizes = set()

    def context(self, rows: int, make_batch: Callable[[], Batch]) -> AbstractContextManager[None]:
        """Returns the context in which to run the model on batches like this one, which has so many `rows`."""
        is_checked_device = self._checks_cpu or self.model.device.type == "cuda"
        if not is_checked_device or fk.backend_for(self.model.counts) == "reference" or not rows:
            return nullcontext()
        with _one_at_a_time:
            if not self._has_failed and rows.bit_length() not in self._passed_sizes:
                if fault := find_fault(self.model, make_batch()):
                    self._reject(fault)
                else:
                    self._passed_sizes.add(rows.bit_length())
        return plain_pytorch() if self._has_failed else nullcontext()

    def _reject(self, fault: str) -> None:
        """Gives up the kernels for good, or raises if the user has forced them."""
        backend = fk.backend_for(self.model.counts)
        if fk.forced_backend():
            raise fk.BackendError(f"the forced {backend} back end is unusable for this model: {fault}")
        log(f"the {backend} back end is not used, since {fault}. Answering with slower plain PyTorch instead")
        self._has_failed = True


@torch.no_grad()
def find_fault(model: VQAModel, batch: Batch) -> str | None:
    """Says how the model's results on this batch differ from plain PyTorch's, or returns None if they agree."""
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
    for name, error, limit in (
        ("features", _largest_error(features, expected_features), backbone_limit),
        ("probabilities", _largest_error(probabilities, expected_probabilities), head_limit),
    ):
        if error > limit:
            return f"its {name} differ from plain PyTorch's by {error:.1e}"
    return None


def _probabilities(model: VQAModel, features: Sequence[Tensor]) -> list[Tensor]:
    """Returns the model's probabilities, and then each head's, which a calibration may read."""
    outputs = model.outputs(features)
    return [outputs.log_p.exp(), *(logits.softmax(-1) for logits in outputs.heads)]


def _largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest relative error. What is not finite in plain PyTorch either is no fault of a kernel."""
    errors = []
    for ours, plain in zip(found, expected, strict=True):
        is_finite = plain.isfinite()
        distance = (ours - plain).where(is_finite, 0).norm()
        size = plain.where(is_finite, 0).norm().clamp_min(1e-12)
        errors.append((distance / size).nan_to_num(torch.inf).item())
    return max(errors)
