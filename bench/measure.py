"""Time, peak memory and the machine's own limits."""

import ctypes
import gc
import math
import platform
import re
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from fastvqa_kernels._core.products import matmul

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Job = Callable[[], object]


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def seconds(job: Job, repeats: int = 1) -> float:
    """Return the mean wall time of a call. A GPU is waited for once, after all the calls, as in a training loop."""
    _wait()
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    _wait()
    return (time.perf_counter() - start) / repeats


def in_turns(*jobs: Job, budget: float = 0.15) -> list[float]:
    """Return each short job's seconds, from turns of about half a millisecond that fill the budget.

    Such a turn is rarely interrupted, so the lower quartile of the turns shows a job's own time on a busy machine too.
    """
    slowest = max(min(seconds(job) for _ in range(3)) for job in jobs)
    repeats = math.ceil(5e-4 / slowest)
    rounds = max(7, int(budget / (slowest * repeats * len(jobs))))
    turns = [[seconds(job, repeats) for job in jobs] for _ in range(rounds)]
    return [statistics.quantiles(of_job)[0] for of_job in zip(*turns, strict=True)]


def on_device(job: Job, repeats: int = 8) -> tuple[float, float]:
    """Return the seconds for which a call keeps the GPU busy, and its number of kernels, copies and fills."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(job, repeats)
    events = [event for event in profile.events() if event.device_type.name == "CUDA" and not event.is_user_annotation]
    spans = [(event.time_range.start, event.time_range.end) for event in events]
    return covered(spans) / 1e6 / repeats, len(spans) / repeats


def covered(spans: list[tuple[float, float]]) -> float:
    """Return the length of the spans' union, so that kernels on several streams count once."""
    total = 0.0
    reached = -math.inf
    for start, end in sorted(spans):
        total = total + max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _resident(field: str) -> int:
    """Return a memory figure of this process from /proc, in bytes."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def peak_bytes(job: Job) -> int | None:
    """Return the memory that the job adds at its peak: allocated on a GPU, or else resident. It needs glibc there."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        seconds(job)
        return torch.cuda.max_memory_allocated() - before
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident("VmRSS")
    job()
    return max(_resident("VmHWM") - before, 0)


def product_rate(dtype: torch.dtype) -> float:
    """Measure the FLOP/s of a large matrix product, by the fastest library that torch ships.

    It is not cached, because a machine's speed drifts.
    """
    n = 8192 if DEVICE == "cuda" else 1536
    a = torch.randn(n, n, device=DEVICE).to(dtype)
    return 2 * n**3 / min(seconds(lambda: matmul(a, a.T), 10 if DEVICE == "cuda" else 1) for _ in range(12))


@cache
def bandwidth(size: int) -> float:
    """Measure the bytes per second that a copy moves, at the job's own `size` so that the cache helps both alike."""
    source, destination = torch.ones(2, max(size // 8, 1), device=DEVICE)
    return size / min(seconds(lambda: destination.copy_(source), 100 if DEVICE == "cuda" else 3) for _ in range(10))


def machine() -> dict[str, str | int]:
    """Describe the device, the number of threads and the version of torch."""
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    device = f"{processor}, {torch.backends.cpu.get_cpu_capability()}"
    if DEVICE == "cuda":
        device = torch.cuda.get_device_name()
    return {
        "device": device,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }
