"""Large CPU buffers on huge pages.

The allocator returns a large buffer to the system when it is freed, so the next call faults in every 4 kB of it again,
which can cost as much as the kernel that fills it. NumPy gives the same advice for its own arrays.
"""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from .torch_private import is_functional

HUGE_FROM = 32 << 20  # bytes; glibc reuses smaller buffers, and there the advice only costs time
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux alone has it
_libc = ctypes.CDLL(None) if _ADVICE else None


def _on_huge_pages(out: Tensor) -> Tensor:
    if _libc and type(out) is Tensor and out.nbytes >= HUGE_FROM and out.is_cpu and not is_functional(out):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        length = (out.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(out.data_ptr() + skipped), ctypes.c_size_t(length), _ADVICE)
    return out


def empty(like: Tensor, shape: Sequence[int] | int, dtype: torch.dtype | None = None) -> Tensor:
    """like.new_empty(shape), for use outside compiled code."""
    # A shape that is not passed by keyword doubles the time of this call, as of `view` and `reshape`.
    size = (shape,) if isinstance(shape, (int, torch.SymInt)) else shape
    return _on_huge_pages(like.new_empty(size=size, dtype=dtype))


def empty_like(like: Tensor) -> Tensor:
    """torch.empty_like, for use outside compiled code."""
    return _on_huge_pages(torch.empty_like(like))
