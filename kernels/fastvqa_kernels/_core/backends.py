"""Chooses the back end that serves a call.

A back end is one implementation of the operators:

- "reference": plain PyTorch. It defines the results, and serves float64 and any device that has no other.
- "cpu": the C++ kernels.
- "triton": the Triton kernels, on a GPU or in Triton's interpreter.
- "cuda": the CUDA kernel of the χ² operators, which is used only if it is forced.
"""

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
_DEFAULT_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}

# Every call reads FASTVQA_BACKEND, which is usually unset. `os.environ.get` finds that out by raising two exceptions,
# which takes a third as long as a small F.linear. So `forced_backend` asks the private dictionary behind it.
_ENVIRONMENT = vars(os.environ)["_data"]
_BACKEND_KEY = os.environ.encodekey("FASTVQA_BACKEND")


class BackendError(RuntimeError):
    """The back end that was forced cannot serve the call."""


class _ForcedInThread(threading.local):
    """The name that `backend` has set in this thread, or "" outside it."""

    def __init__(self) -> None:
        self.name = ""


_forced = _ForcedInThread()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a back end for this thread's calls inside a `with` block. It overrides FASTVQA_BACKEND.

    A call that the back end cannot serve raises `BackendError`, and never falls back to another.

    Args:
        name: "reference", "cpu", "triton" or "cuda".

    Raises:
        ValueError: If there is no back end of that name.
    """
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, got {name!r}")
    previous = _forced.name
    _forced.name = name
    try:
        yield
    finally:
        _forced.name = previous


def forced_backend() -> str:
    """Return the name of the back end that `backend` or FASTVQA_BACKEND forces, or "" if neither does."""
    if _forced.name:
        return _forced.name
    if _BACKEND_KEY in _ENVIRONMENT:
        return os.environ["FASTVQA_BACKEND"]
    return ""


def device_type(tensor: Tensor) -> str:
    """Return `tensor.device.type`, which on a CPU is quicker to find in this way."""
    return "cpu" if tensor.is_cpu else tensor.device.type


def backend_for(tensor: Tensor) -> str:
    """Return the name of the back end that would serve a call on this tensor.

    Under torch.func and forward-mode autograd, that is always the reference.

    Args:
        tensor: A tensor of any shape. Only its device and its dtype matter.

    Returns:
        "reference", "cpu", "triton" or "cuda".

    Raises:
        BackendError: If a forced back end does not take this device or dtype.
    """
    if in_transform():
        return "reference"
    return _choose(forced_backend(), device_type(tensor), tensor.dtype)


def choose_backend(*tensors: Tensor | None, has_cuda: bool = False) -> str:
    """Return the back end for one call, and check that its tensors share a device.

    Args:
        *tensors: The call's tensors, of which only the first may not be None. Any in float64 selects the reference.
        has_cuda: Whether the operator has a "cuda" back end.
    """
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
    """Return whether the C++ kernels serve this tensor.

    It is for operators that have no other fused back end, and elsewhere leave fusion to torch.compile.
    """
    return tensor.is_cpu and backend_for(tensor) == "cpu"


@compile_time
def capability(device: torch.device) -> tuple[int, int] | None:
    """Return a GPU's compute capability, or None for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def triton_uses_tensor_cores(device: torch.device) -> bool:
    """Return whether a matrix product belongs inside a Triton kernel on this device.

    Before sm_80, as on a T4, only cuBLAS uses the tensor cores. Triton's interpreter counts as a recent GPU.
    """
    version = capability(device)
    return version is None or version >= (8, 0)


def compile_ahead(run: Callable[[], object]) -> None:
    """Compile, in parallel, the Triton kernels that `run` would launch.

    The rest of `run` takes place as usual, but those kernels are skipped: their results are zero, and their gradients
    are uninitialised memory. So discard what it computes, and let no optimiser apply it.

    Args:
        run: A function of no arguments, such as one forward and backward pass. Without Triton, it is not called.
    """
    if why_unavailable("triton", "cuda") is None:
        from . import triton_launch

        triton_launch.compile_ahead(run)


@cache
def backend_module(family: str, name: str) -> ModuleType:
    """Import and return `fastvqa_kernels.<family>.<name>`. So Triton is imported only when a call needs it."""
    return importlib.import_module(f"fastvqa_kernels.{family}.{name}")


@cache
def why_unavailable(name: str, device: str) -> str | None:
    """Load a back end. Return why it cannot run on this type of device, or None if it can."""
    try:
        if name == "cpu":
            native.load_cpu()
            if device != "cpu":
                return "it takes CPU tensors"
        elif name == "cuda":
            native.load_cuda()
            if device != "cuda":
                return "it takes CUDA tensors"
        elif name == "triton":
            return _why_triton_unavailable(device)
    except (ImportError, OSError) as error:
        return str(error)
    return None


def _why_triton_unavailable(device: str) -> str | None:
    from .triton_common import INTERPRETED

    if INTERPRETED and device in ("cpu", "cuda"):
        return None
    if device == "cuda":
        return _start_triton_driver()
    return "it takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1"


def _start_triton_driver() -> str | None:
    """Start Triton's driver, which a C compiler builds on first use. Return why that fails, if it does."""
    import triton

    try:
        triton.runtime.driver.active  # noqa: B018
    except Exception as error:  # a missing compiler, Python header or libcuda each raises its own
        return f"Triton cannot compile and start its driver: {error}"
    return None


@compile_time
def _choose(forced: str, device: str, dtype: torch.dtype) -> str:
    """Call `_decide` out of the sight of torch.compile, which would trace through its cache."""
    return _decide(forced, device, dtype == torch.float64)


@cache  # which also makes the warning come only once
def _decide(forced: str, device: str, is_float64: bool) -> str:
    """Return the forced back end if there is one, and otherwise the fastest that can serve the call."""
    if forced:
        _check_forced(forced, device, is_float64)
        return forced
    fastest = _DEFAULT_BY_DEVICE.get(device)
    if is_float64 or fastest is None:
        return "reference"
    reason = why_unavailable(fastest, device)
    if reason:
        warnings.warn(f"fastvqa runs on the slow reference back end, not on {fastest}: {reason}", stacklevel=2)
        return "reference"
    return fastest


def _check_forced(name: str, device: str, is_float64: bool) -> None:
    """Raise unless the forced back end exists and can serve the call."""
    if name not in NAMES:
        raise BackendError(f"FASTVQA_BACKEND must be one of {', '.join(NAMES)}, got {name!r}")
    if is_float64 and name != "reference":
        raise BackendError(f"the {name} back end cannot serve this call: it does not take float64")
    reason = why_unavailable(name, device)
    if reason:
        raise BackendError(f"the {name} back end cannot serve this call: {reason}")
