"""Loads the libraries that setup.py builds from csrc/."""

import ctypes
import sys
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from .torch_private import compile_time

FOLDER = Path(__file__).parents[1]
cpu = torch.ops.fastvqa_cpu
_library = torch.library.Library("fastvqa_cpu", "IMPL")
_RETURN_TENSORS = (
    "small_loss", "small_loss_backward", "small_softmax", "small_predict",
    "small_chi2_loss", "small_dropout", "small_margin_logits", "small_frozen_linear",
)  # fmt: skip


def _path(name: str, needs: str) -> Path:
    path = FOLDER / f"{name}.abi3.so"
    if sys.platform == "win32":
        raise OSError("its library does not build on Windows; use WSL")
    if not path.exists():
        raise OSError(f"its library was not built; reinstall fastvqa with {needs}, and without FASTVQA_NO_BUILD")
    return path


@cache
def load_cpu() -> None:
    torch.ops.load_library(str(_path("_cpu", "a C++ compiler")))
    for name in _RETURN_TENSORS:  # whose callers attach the gradient, where autograd would attach a warning
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")


@compile_time
def simd_level() -> str:
    """The instruction set that the loaded C++ kernels use."""
    return cpu.simd_level()


@compile_time
def byte_instruction() -> str:
    """The instruction with which the loaded C++ kernels multiply int8: "vnni", "sdot", or "" for plain ones."""
    return cpu.byte_instruction()


@cache
def load_cuda() -> ctypes.CDLL:
    return ctypes.CDLL(str(_path("_cuda", "nvcc on the PATH")))


def widen_float16(tensor: Tensor) -> Tensor:
    """The C++ kernels read float32 and bfloat16, so float16 is widened."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor
