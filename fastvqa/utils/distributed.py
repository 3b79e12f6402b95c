"""Communication among the processes that torchrun starts. A single process needs no process group for any of it."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastvqa.utils.errors import InputError

T = TypeVar("T")


def world_size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    """Return this process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join torchrun's processes for the length of the block, unless the program has already done so."""
    is_alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    if is_alone or dist.is_initialized():
        yield
        return
    # torch.compile imports this module, whose default arguments keep a reference to any group that exists by then.
    # Gloo's threads would then outlive the group, and one that frees a tensor while Python exits aborts the process.
    importlib.import_module("torch.distributed.nn")

    # Objects and flags go through gloo, so that passing them never waits for the GPU. The other processes wait
    # while rank 0 fits calibration, which on a large val can outlast the default timeout.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=2))
    try:
        yield
    except BaseException:
        # NCCL's shutdown would wait for the others, which may be in a collective that this process never joins.
        # torchrun ends them once this one has gone.
        if device.type != "cuda":
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def all_gather_rows(local: Tensor) -> Tensor:
    """Concatenate every process's rows in rank order. The gradient reaches only this process's own rows."""
    if world_size() == 1:
        return local
    if torch.compiler.is_compiling():
        # Not a decorator, since that would make every command import the compiler.
        return torch.compiler.disable(_gather)(local)
    return _gather(local)


def _gather(local: Tensor) -> Tensor:
    parts = [torch.empty_like(local, memory_format=torch.contiguous_format) for _ in range(world_size())]
    dist.all_gather(parts, local.detach().contiguous())
    parts[rank()] = local
    return torch.cat(parts)


def sum_over_processes(tensor: Tensor) -> None:
    """Replace `tensor`, in place, with its sum over all processes."""
    if world_size() > 1:
        dist.all_reduce(tensor)


def all_gather_objects(value: T) -> list[T]:
    """Return every process's value, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: Any) -> Any:
    """Return rank 0's value in every process."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def gather_to_rank0(value: Any) -> list[Any]:
    """Return every process's value in rank order on rank 0, and an empty list elsewhere. It needs a process group."""
    if rank() > 0:
        dist.gather_object(value)
        return []
    values = [None] * world_size()
    dist.gather_object(value, values)
    return values


def any_rank(*flags: bool) -> list[bool]:
    """Return, for each flag, whether it is set in any process."""
    if world_size() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(votes)
    return votes.bool().tolist()


def run_on_rank0(action: Callable[[], T], others: Callable[[], object] = lambda: None) -> T:
    """Run `action` on rank 0 and return its result in every process, or raise its `InputError` or `OSError` in all.

    The other processes run `others` meanwhile. Nothing starts until all have arrived, so if every change to a folder
    goes through this function, they all see the folder in the same state.
    """
    if world_size() == 1:
        return action()
    any_rank(False)  # a barrier that does not wait for the GPU
    outcome: Any
    try:
        outcome = action() if rank() == 0 else others()
    except (InputError, OSError) as error:
        outcome = error
    outcome = broadcast(outcome)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
