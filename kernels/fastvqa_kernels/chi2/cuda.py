"""The χ² solver on the CUDA C++ kernel, which is called through ctypes. op.py describes its arguments and results."""

from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.native import load_cuda
from .radius import radius_on_device

_solve = load_cuda().fastvqa_chi2_solve
_solve.argtypes = [
    c_void_p, c_void_p, c_void_p,  # points, mask and radius
    c_void_p, c_void_p, c_void_p,  # weights, value and gain
    c_int64, c_int64,  # rows, and entries in each
    c_bool,  # project
    c_int, c_void_p,  # the device and the stream
]  # fmt: skip
_solve.restype = c_char_p  # an error message, or None


def _pointer(tensor: Tensor, points: Tensor, dtype: torch.dtype, axes: int) -> int:
    """Return the address of a tensor that has the first `axes` axes of `points`. The kernel can check nothing."""
    has_shape = points.dim() == 2 and tensor.shape == points.shape[:axes]
    is_on_device = tensor.is_cuda and tensor.device == points.device
    if not (has_shape and is_on_device and tensor.dtype == dtype and tensor.is_contiguous()):
        raise ValueError(f"the χ² kernel needs a contiguous CUDA tensor of {dtype} that matches its points")
    return tensor.data_ptr()


def solve(
    points: Tensor,
    mask: Tensor | None,
    radius: Tensor | None,
    fixed_radius: float,
    project: bool,
    weights: Tensor,
    value: Tensor,
    gain: Tensor,
) -> None:
    """Solve each row of `points` [rows, N], and fill `weights` [rows, N], `value` [rows] and `gain` [rows]."""
    points = points.float().contiguous()
    mask = contiguous_or_none(mask)
    radius = radius_on_device(points, radius, fixed_radius)
    if len(points) == 0:
        return
    error = _solve(
        _pointer(points, points, torch.float32, axes=2),
        None if mask is None else _pointer(mask, points, torch.bool, axes=2),
        _pointer(radius, points, torch.float64, axes=1),
        _pointer(weights, points, torch.float32, axes=2),
        _pointer(value, points, torch.float32, axes=1),
        _pointer(gain, points, torch.float64, axes=1),
        *points.shape,
        project,
        points.device.index,
        torch.cuda.current_stream(points.device).cuda_stream,
    )
    if error:
        raise RuntimeError(f"the χ² kernel failed: {error.decode()}")
