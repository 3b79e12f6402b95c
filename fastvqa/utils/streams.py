"""CUDA streams and graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.utils.errors import InputError, one_line

_overlapping = False


@contextmanager
def parallel_streams_enabled(enabled: bool) -> Iterator[None]:
    """Lets `on_parallel_streams` use streams. They cost host time and memory, which only a captured step repays."""
    global _overlapping
    before, _overlapping = _overlapping, enabled
    try:
        yield
    finally:
        _overlapping = before


@cache
def _side_stream(main: torch.cuda.Stream, index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(main.device)


def _lend(value: Any, stream: torch.cuda.Stream) -> None:
    """Keeps the allocator from reusing these tensors' memory while another stream still reads it."""
    if isinstance(value, Tensor):
        value.record_stream(stream)
    elif isinstance(value, tuple | list):
        for item in value:
            _lend(item, stream)


def on_parallel_streams(*jobs: partial[Any]) -> list[Any]:
    """Runs independent jobs in order, or each on its own stream. Autograd keeps those streams going back."""
    if torch.compiler.is_compiling() or not _overlapping:
        return [job() for job in jobs]
    main = torch.cuda.current_stream()
    streams = [_side_stream(main, index) for index in range(1, len(jobs))]
    for stream in streams:
        stream.wait_stream(main)
    results = [jobs[0]()]
    for job, stream in zip(jobs[1:], streams, strict=True):
        _lend(job.args, stream)
        with torch.cuda.stream(stream):
            results.append(job())
        _lend(results[-1], main)
    for stream in streams:
        main.wait_stream(stream)
    return results


def capture_graphs(stages: Sequence[Callable[[], None]], before: Callable[[], None]) -> list[Callable[[], None]]:
    """A CUDA graph of each stage, to be replayed in this order. `before` readies their input for one pass."""
    stream, graphs = torch.cuda.Stream(priority=-1), [torch.cuda.CUDAGraph() for _ in stages]
    before()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # autograd ties a weight's gradient to the stream of its first use
        fk.compile_ahead(lambda: [stage() for stage in stages])
    torch.cuda.synchronize()
    # The first pass tunes. The second fails on a wait for the device, which would spoil a capture.
    for mode in ("default", "error"):
        before()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.cuda.stream(stream), parallel_streams_enabled(True):
                for stage in stages:
                    stage()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
    before()
    pool = torch.cuda.graph_pool_handle()
    try:
        for graph, stage in zip(graphs, stages, strict=True):
            # NCCL's watchdog thread makes calls that the default mode would take for errors.
            recording = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
            with recording, parallel_streams_enabled(True):
                stage()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # torch may leave the stream and the generator capturing, so no other step can follow
        raise InputError(
            f"the step cannot be captured in a CUDA graph ({one_line(error)}); --no-compile trains without one"
        ) from error
    return [graph.replay for graph in graphs]
