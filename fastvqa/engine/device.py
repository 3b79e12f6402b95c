"""The device and the precision of a run."""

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
_cudnn_settings: list[bool] = []  # what each open `plain_pytorch` found, in any thread; the first is the user's


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise InputError(f"--device {name} needs GPU {number}, and torch finds {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def choose_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if fk.cpu_has_bf16() else "fp32"


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    mixed = dtype != torch.float32
    # A CUDA graph cannot hold autocast's cache, and no weight is used twice in a step.
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Uses neither our kernels nor cuDNN's. All threads share cuDNN's switch, so the last to leave restores it."""
    with _cudnn_lock:
        _cudnn_settings.append(torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    try:
        with fk.backend("reference"):
            yield
    finally:
        with _cudnn_lock:
            torch.backends.cudnn.enabled = _cudnn_settings.pop()


def allows_low_precision_matmul(device: torch.device) -> bool:
    """Whether torch's settings let this device multiply float32 matrices in TF32 or bfloat16."""
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def uses_cudnn(model: nn.Module, device: torch.device) -> bool:
    """Whether cuDNN runs any of the model's layers, which by default it does in TF32."""
    has_layers = any(isinstance(layer, nn.RNNBase | nn.Conv1d | nn.Conv2d) for layer in model.modules())
    return device.type == "cuda" and has_layers


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
