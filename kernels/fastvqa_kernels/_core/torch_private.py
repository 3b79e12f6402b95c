"""Every private torch name that the project uses, each with its reason.

tests/kernels/test_torch_private.py checks what each one does, and that no other file uses one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
_BATCHING: Any = torch._C._parse_dispatch_key("VmapMode")


def in_dispatch_mode() -> bool:
    """Fake tensors, make_fx and FLOP counters must see a fused call as one operator. No public call reveals them."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_transform() -> bool:
    """Whether torch.func or forward-mode autograd is at work. The public tests look at one tensor at a time."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_batched_backward() -> bool:
    """Whether `is_grads_batched` is at work, as in a vectorised Jacobian. It has a vmap apart from torch.func's."""
    return torch._C._dispatch_tls_is_dispatch_key_included(_BATCHING)


def in_autocast() -> bool:
    """Whether autocast is on for any device. The public test asks about one, by a name that it must parse."""
    return torch._C._is_any_autocast_enabled()


def in_plain_eager_mode() -> bool:
    """Whether nothing traces or transforms. The public tests together take a third of a small call's time."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def without_wrapper(overload: Any) -> Callable[..., Any]:
    """The C++ function behind an operator's overload, whose own `__call__` is a Python function."""
    return overload._op


def autocast_disabled() -> AbstractContextManager[Any]:
    """torch.autocast(enabled=False) serves one device and takes several microseconds, which a small call feels."""
    return torch._C._DisableAutocast()


def assert_async(condition: Tensor, message: str) -> None:
    """Raises on a CPU and trips a device assert on a GPU. Every public check would make the host wait for the GPU."""
    torch._assert_async(condition, message)


def is_functional(tensor: Tensor) -> bool:
    """A tensor under functionalisation has the plain type but no memory, and nothing public says so."""
    return torch._is_functional_tensor(tensor)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear through oneDNN, which the public calls use for float32 only on tensors in its own layout."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def compile_time(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of the compiler and of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
