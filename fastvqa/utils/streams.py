"""Runs independent work on parallel CUDA streams, and captures work in CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.utils.errors import InputError, one_line

_use_parallel_streams = False


@contextmanager
def parallel_streams_enabled(enabled: bool) -> Iterator[None]:
    """Turn the streams of `on_parallel_streams` on or off within the block.

    They are off by default, since they cost host time and memory that only a CUDA graph repays.
    """
    global _use_parallel_streams
    before = _use_parallel_streams
    _use_parallel_streams = enabled
    try:
        yield
    finally:
        _use_parallel_streams = before


@cache
def _side_stream(main: torch.cuda.Stream, index: int) -> torch.cuda.Stream:
    """Return the stream that runs job number `index` beside `main`. It is the same one at every call."""
    return torch.cuda.Stream(main.device)


def _record_stream(value: Any, stream: torch.cuda.Stream) -> None:
    """Keep the allocator from reusing the memory of the tensors in `value` while `stream` still reads it."""
    if isinstance(value, Tensor):
        value.record_stream(stream)
    elif isinstance(value, tuple | list):
        for item in value:
            _record_stream(item, stream)


def on_parallel_streams(*jobs: partial[Any]) -> list[Any]:
    """Run independent jobs and return their results, in order.

    Within `parallel_streams_enabled(True)` each job has its own CUDA stream, which autograd also uses for that job's
    backward pass. Otherwise they run one after another. A job is a `partial` so that its input tensors can be found.
    """
    if torch.compiler.is_compiling() or not _use_parallel_streams:
        return [job() for job in jobs]
    main = torch.cuda.current_stream()
    streams = [_side_stream(main, index) for index in range(1, len(jobs))]
    for stream in streams:
        stream.wait_stream(main)
    results = [jobs[0]()]
    for job, stream in zip(jobs[1:], streams, strict=True):
        _record_stream(job.args, stream)
        with torch.cuda.stream(stream):
            results.append(job())
        _record_stream(results[-1], main)
    for stream in streams:
        main.wait_stream(stream)
    return results


def capture_graphs(stages: Sequence[Callable[[], None]], before: Callable[[], None]) -> list[Callable[[], None]]:
    """Capture each stage in a CUDA graph, and return the functions that replay them, to be called in the same order.

    Args:
        stages: The work, which runs several times before it is captured.
        before: Readies the stages' input, and is called before each of those passes.

    Raises:
        InputError: The stages do something that a graph cannot hold.
    """
    stream = torch.cuda.Stream(priority=-1)
    graphs = [torch.cuda.CUDAGraph() for _ in stages]
    _warm_up(stages, before, stream)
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


def _warm_up(stages: Sequence[Callable[[], None]], before: Callable[[], None], stream: torch.cuda.Stream) -> None:
    """Compile and tune the stages' kernels, and check that they never wait for the device."""
    before()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # autograd ties a weight's gradient to the stream of its first use
        fk.compile_ahead(lambda: [stage() for stage in stages])
    torch.cuda.synchronize()
    # The first pass tunes. The second fails on a wait for the device, which would spoil a capture.
    for sync_debug_mode in ("default", "error"):
        before()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode(sync_debug_mode)
        try:
            with torch.cuda.stream(stream), parallel_streams_enabled(True):
                for stage in stages:
                    stage()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
