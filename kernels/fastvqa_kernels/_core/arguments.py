"""Checks of shapes and dtypes, with errors that name the argument."""

import torch
from torch import Tensor


def check_shape(name: str, tensor: Tensor | None, *shape: int | str) -> None:
    """A floating-point tensor of this shape. A string stands for any size."""
    if tensor is None:
        return
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {tensor.dtype}")
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and size != wanted for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")


def as_index(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be an integer tensor, got {tensor.dtype}")
    return tensor.long().contiguous()


def assert_in_range(name: str, index: Tensor, size: int) -> None:
    """Raises on the CPU and trips a device assert on a GPU, with no synchronisation."""
    torch._assert_async(((index >= 0) & (index < size)).all(), f"{name} is out of range")


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
