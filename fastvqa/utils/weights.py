"""A module's tensors by name, each once, for saving and loading."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fastvqa.utils.errors import InputError


def named_tensors(module: nn.Module, frozen: bool = True) -> dict[str, Tensor]:
    """Its parameters and lasting buffers. A tied tensor appears under its first name alone."""
    first: dict[Tensor, str] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if frozen or tensor.requires_grad or not isinstance(tensor, nn.Parameter):
            first.setdefault(tensor, name)
    return {name: tensor for tensor, name in first.items()}


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def within(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")}


@torch.no_grad()
def copy_into(targets: dict[str, Tensor], saved: dict[str, Tensor], path: Path) -> None:
    for name in sorted(targets.keys() | saved.keys()):
        shapes = [list(side[name].shape) if name in side else "absent" for side in (saved, targets)]
        if shapes[0] != shapes[1]:
            raise InputError(f"{path} does not fit the model: {name} is {shapes[0]} there and {shapes[1]} here")
        targets[name].copy_(saved[name])
