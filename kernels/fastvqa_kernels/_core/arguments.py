"""Checks of an operator's arguments, with errors that name the argument at fault."""

import torch
from torch import Tensor

from .torch_private import assert_async, in_transform


def check_shape(name: str, tensor: Tensor | None, *shape: int | str) -> None:
    """Raise unless `tensor` is None, or a floating-point tensor of this shape.

    A string in `shape` stands for any size, and names that axis in the error: `check_shape("weight", w, "C", 64)`.
    """
    if tensor is None:
        return
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {tensor.dtype}")
    sizes = tensor.shape
    if len(sizes) == len(shape):
        for axis, expected in enumerate(shape):
            if type(expected) is not str and sizes[axis] != expected:
                break
        else:  # every axis matches
            return
    raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")


def as_index(name: str, tensor: Tensor) -> Tensor:
    """Return an integer tensor as contiguous int64, and refuse any other kind of tensor."""
    if tensor.dtype == torch.int64:
        return tensor.contiguous()
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be an integer tensor, got {tensor.dtype}")
    return tensor.long().contiguous()


def assert_all(condition: Tensor, message: str) -> None:
    """Assert that a boolean tensor is true everywhere, without making the host wait for the device.

    A failure raises on a CPU, and trips a device assert on a GPU.
    """
    if not in_transform():
        assert_async(condition.all(), message)
    elif not torch.compiler.is_compiling():  # vmap cannot batch an assertion, so it is made on the whole batch
        assert_async(torch.func.debug_unwrap(condition).all(), message)


def assert_in_range(name: str, index: Tensor, size: int) -> None:
    """Assert that every index is from 0 to `size` − 1."""
    assert_all((index >= 0) & (index < size), f"{name} is out of range")


def as_number(name: str, value: float | Tensor) -> float:
    """Return an option as a float. Refuse a tensor that requires a gradient, which `float` would silently drop."""
    if isinstance(value, Tensor):
        check_constant(name, value)
    return float(value)


def check_constant(name: str, tensor: Tensor | None) -> None:
    """Refuse a tensor that requires a gradient, for an argument that the operator does not differentiate."""
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} is a constant and gets no gradient: detach it")


def wants_gradient(*tensors: Tensor | None) -> bool:
    """Return whether autograd would record a call on these tensors."""
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def sizes_satisfy(condition: bool) -> bool:
    """Return a condition on tensor sizes, in a form that is safe to branch on under torch.export.

    An exported program has one branch for all the sizes that it allows. So during an export, the condition counts as
    true only if it is true for all of them.
    """
    if not torch.compiler.is_exporting():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imported late, since it loads sympy

    return statically_known_true(condition)


def contiguous_or_none(tensor: Tensor | None) -> Tensor | None:
    """Return `tensor.contiguous()`, or None for None."""
    return None if tensor is None else tensor.contiguous()
