"""Allocates large CPU buffers on huge pages.

The allocator returns a large buffer to the system when it is freed, so the next call faults in every 4 kB of it again,
which can cost as much as the kernel that fills it. NumPy asks for huge pages for its own arrays in the same way.
"""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from .torch_private import is_functional

HUGE_FROM = 32 << 20  # bytes; glibc reuses smaller buffers, and there the request only costs time
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux has it
_libc = ctypes.CDLL(None) if _MADV_HUGEPAGE else None


def _on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask the system to put a new tensor on huge pages, if it is large and has real CPU memory. Return the tensor."""
    if _libc is None or type(tensor) is not Tensor or tensor.nbytes < HUGE_FROM:
        return tensor
    if tensor.is_cpu and not is_functional(tensor):
        # madvise takes whole pages.
        to_first_page = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - to_first_page) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + to_first_page), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return tensor


def empty(like: Tensor, shape: Sequence[int] | int, dtype: torch.dtype | None = None) -> Tensor:
    """Return `like.new_empty(shape, dtype=dtype)`, on huge pages if it is large. Not for use in compiled code."""
    if isinstance(shape, (int, torch.SymInt)):
        shape = (shape,)
    # A shape that is not passed by keyword doubles the time of `new_empty`, as it does that of `view` and `reshape`.
    return _on_huge_pages(like.new_empty(size=shape, dtype=dtype))


def empty_like(like: Tensor) -> Tensor:
    """Return `torch.empty_like(like)`, on huge pages if it is large. Not for use in compiled code."""
    return _on_huge_pages(torch.empty_like(like))
