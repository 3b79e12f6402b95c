"""Lists, names and copies the tensors of modules, for saving and loading."""

import argparse
import pickle
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from fastvqa.utils.errors import InputError

Growth = Collection[tuple[int, int]]  # pairs of an axis's saved length and the greater length that it may have now


class Buffers(nn.Module):
    """A module that holds the given tensors as buffers, for state whose shapes are known only once it is fitted."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


def named_tensors(module: nn.Module, frozen: bool = True) -> dict[str, Tensor]:
    """Return a module's parameters and persistent buffers, by their names in its `state_dict`.

    A tied tensor appears once, under its first name. With `frozen=False`, parameters that need no gradient are left
    out.
    """
    first_names: dict[Tensor, str] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if frozen or not is_frozen:
            first_names.setdefault(tensor, name)
    return {name: tensor for tensor, name in first_names.items()}


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with `prefix` and a dot put before each name."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def within(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix` and a dot, with that start removed. It undoes `under`."""
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


@torch.no_grad()
def copy_into(
    targets: dict[str, Tensor],
    saved: dict[str, Tensor],
    source: Path | str,
    *,
    destination: str = "the model",
    growth: Growth = (),
) -> None:
    """Copy each saved tensor into the target of the same name.

    Args:
        targets: The tensors to fill, in place.
        saved: Their values.
        source: What an error message calls `saved`, such as its file.
        destination: What an error message calls `targets`.
        growth: The ways in which a target's axis may be longer than the saved one, as when a vocabulary has gained
            words. The saved values then fill the start of that axis, and the rest keeps its values.

    Raises:
        InputError: If the names or the shapes differ. Nothing has then been copied.
    """
    mismatches = _mismatches(targets, saved, growth)
    if mismatches:
        message = f"{source} does not fit {destination}: {mismatches[0]}"
        if len(mismatches) > 1:
            message += f", and {len(mismatches) - 1} more like it"
        raise InputError(message)
    for name, values in saved.items():
        leading_part = tuple(slice(length) for length in values.shape)
        targets[name][leading_part].copy_(values)


def _mismatches(targets: dict[str, Tensor], saved: dict[str, Tensor], growth: Growth) -> list[str]:
    """Describe each tensor that has the wrong shape, then each that is missing, then each that is left over."""
    wrong_shapes = [
        f"{name} is {list(saved[name].shape)} there and {list(target.shape)} here"
        for name, target in targets.items()
        if name in saved and not _fits(saved[name].shape, target.shape, growth)
    ]
    missing = [f"it has nothing for {name}" for name in targets if name not in saved]
    left_over = [f"{name} has no place here" for name in saved if name not in targets]
    return wrong_shapes + missing + left_over


def _fits(saved: torch.Size, target: torch.Size, growth: Growth) -> bool:
    if len(saved) != len(target):
        return False
    return all(old == new or (old, new) in growth for old, new in zip(saved, target, strict=True))


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Read the named tensors of a file from `torch.save`, without letting it run code.

    The weights may lie at the top of the file, or under the key "model" or "module". Scalars are left out.
    """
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
    for key in ("model", "module"):
        if isinstance(content.get(key), dict):
            content = content[key]
            break
    return {str(key): value for key, value in content.items() if isinstance(value, Tensor) and value.ndim}
