"""The χ² solver on the CUDA C++ kernel."""

from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.native import load_cuda
from .radius import radius_on_device

_solve = load_cuda().fastvqa_chi2_solve
_solve.argtypes = [*[c_void_p] * 6, c_int64, c_int64, c_bool, c_int, c_void_p]
_solve.restype = c_char_p


def _pointer(tensor: Tensor, like: Tensor, dtype: torch.dtype, dimensions: int) -> int:
    fits = tensor.device == like.device and tensor.dtype == dtype and tensor.shape == like.shape[:dimensions]
    if not (fits and like.dim() == 2 and tensor.is_cuda and tensor.is_contiguous()):
        raise ValueError(f"the χ² kernel needs a contiguous CUDA tensor of {dtype} that matches its points")
    return tensor.data_ptr()


def solve(
    points: Tensor, mask: Tensor | None, radius: Tensor | None, fixed_radius: float, project: bool,
    weights: Tensor, value: Tensor, gain: Tensor,
) -> None:  # fmt: skip
    points, mask, radius = (
        points.float().contiguous(),
        contiguous_or_none(mask),
        radius_on_device(points, radius, fixed_radius),
    )
    error = len(points) and _solve(
        _pointer(points, points, torch.float32, 2),
        None if mask is None else _pointer(mask, points, torch.bool, 2),
        _pointer(radius, points, torch.float64, 1),
        _pointer(weights, points, torch.float32, 2),
        _pointer(value, points, torch.float32, 1),
        _pointer(gain, points, torch.float64, 1),
        *points.shape,
        project,
        points.device.index,
        torch.cuda.current_stream(points.device).cuda_stream,
    )
    if error:
        raise RuntimeError(f"the χ² kernel failed: {error.decode()}")
