"""Loads the libraries that setup.py builds from csrc/."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from .torch_private import compile_time

cpu = torch.ops.fastvqa_cpu


def _path(name: str, needs: str) -> Path:
    path = Path(__file__).parents[1] / f"{name}.abi3.so"
    if not path.exists():
        raise OSError(f"its library was not built; install {needs}, then reinstall fastvqa")
    return path


@cache
def load_cpu() -> None:
    torch.ops.load_library(str(_path("_cpu", "a C++ compiler")))


@compile_time
def simd_level() -> str:
    """The instruction set that the loaded C++ kernels use."""
    return cpu.simd_level()


@cache
def load_cuda() -> ctypes.CDLL:
    return ctypes.CDLL(str(_path("_cuda", "nvcc 12.8 or later")))


def readable(tensor: Tensor) -> Tensor:
    """The C++ kernels read float32 and bfloat16, so float16 is widened."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor
