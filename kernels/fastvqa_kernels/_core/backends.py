"""Chooses the back end that serves a call."""

import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from . import native
from .torch_private import compile_time, in_transform

NAMES = ("reference", "cpu", "triton", "cuda")
# Every call reads FASTVQA_BACKEND. os.environ finds that a name is absent by raising two exceptions, which takes a
# third as long as a small F.linear, so we ask the dictionary behind it.
_ENVIRONMENT = vars(os.environ)["_data"]
_VARIABLE = os.environ.encodekey("FASTVQA_BACKEND")


class BackendError(RuntimeError):
    """A forced back end cannot serve the call."""


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name = ""


_forced = _Forced()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a back end in this thread. It overrides FASTVQA_BACKEND."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, got {name!r}")
    before, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = before


def forced_backend() -> str:
    """The back end that `backend` or FASTVQA_BACKEND forces, or "" if none is."""
    return _forced.name or (os.environ["FASTVQA_BACKEND"] if _VARIABLE in _ENVIRONMENT else "")


def device_type(tensor: Tensor) -> str:
    """Return `tensor.device.type`, which on a CPU is quicker to find in this way."""
    return "cpu" if tensor.is_cpu else tensor.device.type


def backend_for(tensor: Tensor) -> str:
    """The back end that serves this tensor. Under torch.func and forward-mode autograd it is always the reference."""
    if in_transform():
        return "reference"
    return _choose(forced_backend(), device_type(tensor), tensor.dtype)


def choose_backend(*tensors: Tensor | None, has_cuda: bool = False) -> str:
    """The back end for one call. The tensors must share a device."""
    deciding = tensors[0]
    assert deciding is not None
    device = deciding.device
    for tensor in tensors[1:]:
        if tensor is not None:
            if tensor.device != device:
                raise ValueError(f"all tensors must be on one device, got {device} and {tensor.device}")
            if tensor.dtype == torch.float64:
                deciding = tensor
    name = backend_for(deciding)
    if name == "cuda" and not has_cuda:
        raise BackendError("the cuda back end serves only the χ² operators")
    return name


def fused_on_cpu(tensor: Tensor) -> bool:
    """For the backbone's operators, which have a C++ kernel and elsewhere leave fusion to torch.compile."""
    return tensor.is_cpu and backend_for(tensor) == "cpu"


@compile_time
def capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def triton_uses_tensor_cores(device: torch.device) -> bool:
    """Whether a product belongs inside a Triton kernel. Before sm_80, as on a T4, only cuBLAS uses the tensor cores."""
    found = capability(device)
    return found is None or found >= (8, 0)


def compile_ahead(run: Callable[[], object]) -> None:
    """Compiles, side by side, the Triton kernels that `run` launches. Without Triton, `run` is not called.

    The rest of `run` takes place as usual, but those kernels are skipped: their results are zero, and their gradients
    are uninitialised memory. So discard what it computes, and let no optimiser apply it.
    """
    if why_unavailable("triton", "cuda") is None:
        from . import triton_launch

        triton_launch.compile_ahead(run)


@cache
def backend_module(family: str, name: str) -> ModuleType:
    return importlib.import_module(f"fastvqa_kernels.{family}.{name}")


@cache
def why_unavailable(name: str, device: str) -> str | None:
    """Why a back end cannot run on this kind of device, or None if it can."""
    try:
        if name == "cpu":
            native.load_cpu()
            return None if device == "cpu" else "it takes CPU tensors"
        if name == "cuda":
            native.load_cuda()
            return None if device == "cuda" else "it takes CUDA tensors"
        if name == "triton":
            from .triton_common import INTERPRETED

            if device == "cuda" and not INTERPRETED:
                return _start_triton_driver()
            usable = device in ("cpu", "cuda") and INTERPRETED
            return None if usable else "it takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1"
    except (ImportError, OSError) as error:
        return str(error)
    return None


def _start_triton_driver() -> str | None:
    """Starts Triton's driver, which a C compiler builds on first use. Returns why that fails, if it does."""
    import triton

    try:
        triton.runtime.driver.active  # noqa: B018
    except Exception as error:  # a missing compiler, Python header or libcuda each raises its own
        return f"Triton cannot compile and start its driver: {error}"
    return None


@compile_time
def _choose(forced: str, device: str, dtype: torch.dtype) -> str:
    return _decide(forced, device, dtype == torch.float64)


@cache  # which also makes the warning come once
def _decide(forced: str, device: str, double: bool) -> str:
    if forced:
        if forced not in NAMES:
            raise BackendError(f"FASTVQA_BACKEND must be one of {', '.join(NAMES)}, got {forced!r}")
        reason = "it does not take float64" if double and forced != "reference" else why_unavailable(forced, device)
        if reason:
            raise BackendError(f"the {forced} back end cannot serve this call: {reason}")
        return forced
    best = {"cpu": "cpu", "cuda": "triton"}.get(device)
    if double or best is None:
        return "reference"
    if reason := why_unavailable(best, device):
        warnings.warn(f"fastvqa runs on the slow reference back end, not on {best}: {reason}", stacklevel=2)
        return "reference"
    return best
