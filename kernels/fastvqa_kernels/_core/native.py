"""Loads the C++ and CUDA libraries that setup.py builds from csrc/."""

import ctypes
import sys
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from .torch_private import compile_time

FOLDER = Path(__file__).parents[1]
cpu = torch.ops.fastvqa_cpu  # the C++ operators, once `load_cpu` has run
_library = torch.library.Library("fastvqa_cpu", "IMPL")
# The C++ operators that return new tensors. The others fill buffers that their callers give them.
_TENSOR_RETURNING_OPERATORS = (
    "small_loss",
    "small_loss_backward",
    "small_softmax",
    "small_predict",
    "small_chi2_loss",
    "small_dropout",
    "small_margin_logits",
    "small_frozen_linear",
)


def _library_path(name: str, build_tool: str) -> Path:
    """Return the path of a built library, or raise an OSError that says how to get it."""
    path = FOLDER / f"{name}.abi3.so"
    if sys.platform == "win32":
        raise OSError("its library does not build on Windows; use WSL")
    if not path.exists():
        raise OSError(f"its library was not built; reinstall fastvqa with {build_tool}, and without FASTVQA_NO_BUILD")
    return path


@cache
def load_cpu() -> None:
    """Load the C++ operators into `cpu`."""
    torch.ops.load_library(str(_library_path("_cpu", "a C++ compiler")))
    # Their callers attach the gradients. Without a fallthrough, autograd would attach a node that only warns.
    for name in _TENSOR_RETURNING_OPERATORS:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")


@compile_time
def simd_level() -> str:
    """Return the instruction set that the loaded C++ kernels use, such as "avx2"."""
    return cpu.simd_level()


@compile_time
def byte_instruction() -> str:
    """Return the instruction with which the loaded C++ kernels multiply int8: "vnni", "sdot", or "" for plain ones."""
    return cpu.byte_instruction()


@cache
def load_cuda() -> ctypes.CDLL:
    """Load and return the library of the CUDA χ² solver."""
    return ctypes.CDLL(str(_library_path("_cuda", "nvcc on the PATH")))


def widen_float16(tensor: Tensor) -> Tensor:
    """Return a float16 tensor as float32, and any other as it is. The C++ kernels read float32 and bfloat16."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor
