"""Several processes under torchrun. With one process, everything here does nothing."""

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
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    # Imported later, as the compiler does, this would keep the group in its default arguments. Gloo's threads end only
    # with the group's last reference, and one that frees a tensor while Python exits aborts the process.
    importlib.import_module("torch.distributed.nn")

    # Objects and flags go through gloo, so that passing them never waits for the GPU. The other processes wait
    # while the first fits calibration, which on a large val can outlast the default timeout.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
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
    """Every process's rows in rank order. The gradient reaches this process's own rows alone."""
    if world_size() == 1:
        return local
    # As a decorator, this would make every command import the compiler.
    return (torch.compiler.disable(_gather) if torch.compiler.is_compiling() else _gather)(local)


def _gather(local: Tensor) -> Tensor:
    parts = [torch.empty_like(local, memory_format=torch.contiguous_format) for _ in range(world_size())]
    dist.all_gather(parts, local.detach().contiguous())
    parts[rank()] = local
    return torch.cat(parts)


def sum_over_processes(tensor: Tensor) -> None:
    if world_size() > 1:
        dist.all_reduce(tensor)


def all_gather_objects(value: T) -> list[T]:
    """Every process's value, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: Any) -> Any:
    """The first process's value, in every process."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def gather_to_rank0(value: Any) -> list[Any]:
    """Every process's value in rank order, which only the first one gets."""
    values = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None)
    return values


def any_rank(*flags: bool) -> list[bool]:
    """Whether each flag is set in any process."""
    if world_size() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(votes)
    return votes.bool().tolist()


def run_on_rank0(action: Callable[[], T], others: Callable[[], object] = lambda: None) -> T:
    """Runs `action` in the first process and gives all of them its result, or its complaint.

    It waits for all to arrive. So where every change to a folder is made here, they all see the same of it.
    """
    if world_size() == 1:
        return action()
    any_rank(False)
    outcome: Any
    try:
        outcome = action() if rank() == 0 else others()
    except (InputError, OSError) as error:
        outcome = error
    if isinstance(outcome := broadcast(outcome), Exception):
        raise outcome
    return outcome
