"""Time, peak memory and the machine's own limits."""

import ctypes
import gc
import platform
import re
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from fastvqa_kernels._core.products import matmul

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Job = Callable[[], object]


def finish(job: Job) -> None:
    job()
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def seconds(job: Job, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        finish(job)
    return (time.perf_counter() - start) / repeats


def _resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def peak_bytes(job: Job) -> int | None:
    """What the job adds at its peak: allocated GPU memory, or on Linux the process's resident memory."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        finish(job)
        return torch.cuda.max_memory_allocated() - before
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident("VmRSS")
    job()
    return max(_resident("VmHWM") - before, 0)


@cache
def product_rate(dtype: torch.dtype) -> float:
    """FLOP/s of a large product, by the fastest library that torch ships."""
    n = 8192 if DEVICE == "cuda" else 1536
    a = torch.randn(n, n, device=DEVICE).to(dtype)
    return 2 * n**3 / min(seconds(lambda: matmul(a, a.T)) for _ in range(12))


@cache
def bandwidth(size: int) -> float:
    """Bytes read and written per second by a copy of the job's own `size`, so that the cache helps both alike."""
    source, destination = torch.ones(2, max(size // 8, 1), device=DEVICE)
    return size / min(seconds(lambda: destination.copy_(source), 3) for _ in range(10))


def machine() -> dict[str, str | int]:
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return {
        "device": torch.cuda.get_device_name()
        if DEVICE == "cuda"
        else f"{processor}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }
