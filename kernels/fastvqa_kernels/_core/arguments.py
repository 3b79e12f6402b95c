"""Checks of shapes and dtypes, with errors that name the argument."""

import torch
from torch import Tensor

from .torch_private import assert_async, in_transform


def check_shape(name: str, tensor: Tensor | None, *shape: int | str) -> None:
    """A floating-point tensor of this shape. A string stands for any size."""
    if tensor is None:
        return
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {tensor.dtype}")
    sizes = tensor.shape
    if len(sizes) == len(shape):
        for axis, expected in enumerate(shape):
            if type(expected) is not str and sizes[axis] != expected:
                break
        else:
            return
    raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")


def as_index(name: str, tensor: Tensor) -> Tensor:
    """Return an integer tensor as contiguous int64."""
    if tensor.dtype == torch.int64:
        return tensor.contiguous()
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be an integer tensor, got {tensor.dtype}")
    return tensor.long().contiguous()


def assert_all(condition: Tensor, message: str) -> None:
    """Raises on the CPU and trips a device assert on a GPU, with no synchronisation."""
    if not in_transform():
        assert_async(condition.all(), message)
    elif not torch.compiler.is_compiling():  # vmap cannot batch an assertion, so it is made on the whole batch
        assert_async(torch.func.debug_unwrap(condition).all(), message)


def assert_in_range(name: str, index: Tensor, size: int) -> None:
    assert_all((index >= 0) & (index < size), f"{name} is out of range")


def as_number(name: str, value: float | Tensor) -> float:
    """For an option that has no gradient, where float() would drop one in silence."""
    if isinstance(value, Tensor):
        check_constant(name, value)
    return float(value)


def check_constant(name: str, tensor: Tensor | None) -> None:
    """Refuse a tensor that wants a gradient which it would not get."""
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} is a constant and gets no gradient: detach it")


def wants_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd would record a call on these."""
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def sizes_satisfy(condition: bool) -> bool:
    """A condition on sizes that picks a route. An exported program has one route for all its sizes."""
    if not torch.compiler.is_exporting():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which imports sympy

    return statically_known_true(condition)


def contiguous_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
