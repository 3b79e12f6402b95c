"""Telling a DTensor from a tensor, and serving as an FSDP2 unit, without importing either where they are not in use."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor, nn

Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., Any])


def is_dtensor(value: object) -> bool:
    return hasattr(value, "device_mesh")


def full_tensor(value: Value) -> Value:
    """All of a DTensor, as a tensor. Anything else stays as it is."""
    return cast(Any, value).full_tensor() if is_dtensor(value) else value


def full_parameter(value: Value) -> Value:
    """As `full_tensor`, for a tensor that each process may apply to rows of its own. It gets the mean of their gradients."""
    if not is_dtensor(value):
        return value
    from torch.distributed.tensor import Partial

    tensor = cast(Any, value)
    return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim)


def full_parameter_for_head(parameter: Tensor, x: Tensor, *head: Tensor | None) -> Tensor:
    """As `full_parameter`. Between each process's own x and a sharded head, a plain tensor gets that mean too."""
    mesh = next((cast(Any, tensor).device_mesh for tensor in head if is_dtensor(tensor)), None)
    if mesh is not None and parameter.requires_grad and not (is_dtensor(x) or is_dtensor(parameter)):
        from torch.distributed.tensor import DTensor

        parameter = DTensor.from_local(parameter, mesh)
    return full_parameter(parameter)


def fsdp_forward_method(method: Method) -> Method:
    """FSDP2 gathers a unit's parameters for `forward` alone. This has it do so for another method."""

    @wraps(method)
    def call(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        if not hasattr(self, "unshard") or method.__name__ in vars(self):
            return method(self, *arguments, **options)
        from torch.distributed.fsdp import register_fsdp_forward_method

        vars(self)[method.__name__] = method.__get__(self)
        register_fsdp_forward_method(self, method.__name__)
        return getattr(self, method.__name__)(*arguments, **options)

    return cast(Method, call)
