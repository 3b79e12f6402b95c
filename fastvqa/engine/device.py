"""Chooses the device and the precision of a run, and holds the switches of torch that depend on them."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

import fastvqa_kernels as fk
from fastvqa.utils.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_cudnn_lock = threading.Lock()
# The state of cuDNN's switch that each open `plain_pytorch` found, in any thread. The first is the user's own.
_cudnn_was_enabled: list[bool] = []


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the device that `--device` names, and make it the current GPU if it is one.

    None takes a GPU if there is one. Plain "cuda" is this process's own GPU under torchrun, and otherwise the first.
    """
    if not name:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    name = str(name)
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise InputError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise InputError(f"--device {name} needs GPU {number}, and torch finds {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def choose_precision(name: str, device: torch.device) -> str:
    """Return the key of `DTYPES` for a value of `--precision`. "auto" is bf16 wherever the hardware has it."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if fk.cpu_has_bf16() else "fp32"


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return the autocast context for this precision. For float32, it turns autocast off."""
    # A CUDA graph cannot hold autocast's cache, and no weight is used twice in a step.
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False, cache_enabled=False)
    return torch.autocast(device.type, dtype, cache_enabled=False)


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Compute with neither the fused operators' kernels nor cuDNN's.

    All threads share cuDNN's switch, so it is restored by the last of them to leave.
    """
    with _cudnn_lock:
        _cudnn_was_enabled.append(torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    try:
        with fk.backend("reference"):
            yield
    finally:
        with _cudnn_lock:
            torch.backends.cudnn.enabled = _cudnn_was_enabled.pop()


def allows_low_precision_matmul(device: torch.device) -> bool:
    """Return whether torch's settings let this device multiply float32 matrices in TF32 or bfloat16."""
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def uses_cudnn(model: nn.Module, device: torch.device) -> bool:
    """Return whether cuDNN runs any of the model's layers, which by default it does in TF32."""
    has_cudnn_layers = any(isinstance(layer, nn.RNNBase | nn.Conv1d | nn.Conv2d) for layer in model.modules())
    return device.type == "cuda" and has_cudnn_layers


def reseed(seed: int, device: torch.device) -> None:
    """Seed torch's global generator of the CPU and, if `device` is a GPU, that of the current GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished the work that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
