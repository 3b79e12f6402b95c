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
    """Return whether a dispatch mode is on, such as fake tensors, make_fx or a FLOP counter.

    Those must see a fused call as one operator, and no public call reveals them.
    """
    return torch._C._len_torch_dispatch_stack() > 0


def in_transform() -> bool:
    """Return whether torch.func or forward-mode autograd is active. The public tests look at one tensor at a time."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_batched_backward() -> bool:
    """Return whether autograd runs with `is_grads_batched`, as in a vectorised Jacobian.

    That option has a vmap of its own, which `in_transform` does not see.
    """
    return torch._C._dispatch_tls_is_dispatch_key_included(_BATCHING)


def in_autocast() -> bool:
    """Return whether autocast is on for any device. The public test asks about one, by a name that it must parse."""
    return torch._C._is_any_autocast_enabled()


def in_plain_eager_mode() -> bool:
    """Return whether nothing traces or transforms. The public tests together take a third of a small call's time."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def without_wrapper(overload: Any) -> Callable[..., Any]:
    """Return the C++ function behind an operator's overload, whose own `__call__` adds a Python call."""
    return overload._op


def autocast_disabled() -> AbstractContextManager[Any]:
    """Return a context in which autocast is off on every device.

    `torch.autocast(enabled=False)` serves one device, and takes several microseconds, which a small call feels.
    """
    return torch._C._DisableAutocast()


def assert_async(condition: Tensor, message: str) -> None:
    """Raise on a CPU, or trip a device assert, unless `condition` is true. Every public check waits for the GPU."""
    torch._assert_async(condition, message)


def is_functional(tensor: Tensor) -> bool:
    """Return whether this tensor is under functionalisation.

    It then has the plain type but no memory, and nothing public says so.
    """
    return torch._is_functional_tensor(tensor)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return F.linear by oneDNN. In float32, the public calls use oneDNN only for tensors in its own layout."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def all_gather_into(out: Tensor, tensor: Tensor, group_size: int, group: Any) -> None:
    """Start a functional all-gather that fills `out`. No public call both takes a buffer and lets DTensor wait."""
    torch.ops._c10d_functional.all_gather_into_tensor_out(tensor, group_size, group, out=out)


def register_cpu_all_gather(kernel: Callable[[Tensor, int, Any], Tensor]) -> None:
    """Set the CPU kernel of the functional all-gather, which DTensor calls. That operator has no public name."""
    torch.library.register_kernel("_c10d_functional::all_gather_into_tensor", "cpu", kernel)


def compile_time(function: Function) -> Function:
    """Mark a function whose result torch.compile should take as a constant, without tracing it.

    This is `torch.compiler.assume_constant_result`, without its import of the compiler and of Triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
