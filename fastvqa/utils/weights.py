"""A module's tensors by name, each once, for saving and loading."""

import argparse
import pickle
from pathlib import Path

import torch
from torch import Tensor, nn

from fastvqa.utils.errors import InputError


class Buffers(nn.Module):
    """A module whose shapes are known only from its tensors."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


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


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The tensors of a file from `torch.save`, which may not run code."""
    if not path.is_file():
        raise InputError(f"{path} is not a file of weights")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # unilm saves its flags beside the weights
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is not a file of plain tensors; any other pickle could run code") from error
    except Exception as error:  # a damaged pickle fails in many ways
        raise InputError(f"{path} cannot be read as a PyTorch checkpoint: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no named weights")
    state = next((content[key] for key in ("model", "module") if isinstance(content.get(key), dict)), content)
    return {str(key): value for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
