"""Support for DTensor and FSDP2, which imports neither in a program that does not use them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from .gloo import avoid_all_gather_race

Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., Any])


def is_dtensor(value: object) -> bool:
    """Return whether this is a DTensor."""
    return hasattr(value, "device_mesh")


def full_tensor(value: Value) -> Value:
    """Gather a DTensor into a plain tensor. Return anything else as it is."""
    if is_dtensor(value):
        avoid_all_gather_race()
        return cast(Any, value).full_tensor()
    return value


def full_parameter(value: Value) -> Value:
    """Gather a DTensor that each process may apply to a batch of its own. Return anything else as it is.

    The DTensor gets the mean of the processes' gradients.
    """
    if not is_dtensor(value):
        return value
    from torch.distributed.tensor import Partial

    avoid_all_gather_race()
    tensor = cast(Any, value)
    return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim)


def full_parameter_for_head(parameter: Tensor, x: Tensor, *head: Tensor | None) -> Tensor:
    """Return `full_parameter(parameter)`, for a parameter that is used with a head that may be sharded.

    If the head is sharded and each process has a batch of its own, the head gets the mean of the processes'
    gradients. This gives the parameter that mean too, even if it is a plain tensor.

    Args:
        parameter: A tensor or a DTensor, such as a learned margin.
        x: The batch. A plain tensor is this process's own, and a DTensor is shared by all.
        *head: The head's weight and bias.
    """
    sharded = [cast(Any, tensor) for tensor in head if is_dtensor(tensor)]
    has_own_batch = not is_dtensor(x)
    if sharded and has_own_batch and parameter.requires_grad and not is_dtensor(parameter):
        from torch.distributed.tensor import DTensor

        parameter = DTensor.from_local(parameter, sharded[0].device_mesh)
    return full_parameter(parameter)


def fsdp_forward_method(method: Method) -> Method:
    """Decorate a module's method so that FSDP2 gathers the parameters for it, as it otherwise does only for `forward`.

    The method is registered with FSDP2 on its first call after the module has been sharded.
    """

    @wraps(method)
    def call(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        is_fsdp_module = hasattr(self, "unshard")
        if not is_fsdp_module or method.__name__ in vars(self):  # a registered method is an attribute of the instance
            return method(self, *arguments, **options)
        from torch.distributed.fsdp import register_fsdp_forward_method

        vars(self)[method.__name__] = method.__get__(self)  # so that FSDP2 wraps the method, and not this decorator
        register_fsdp_forward_method(self, method.__name__)
        return getattr(self, method.__name__)(*arguments, **options)

    return cast(Method, call)
