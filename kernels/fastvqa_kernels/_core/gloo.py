"""Keeps DTensor's all-gathers on a CPU clear of a data race in torch's gloo back end, seen in torch 2.14.

When a collective ends, `ProcessGroupGloo::runLoop` assigns its name to a std::string that the group's two worker
threads share, without a lock. A name of up to 15 characters is copied in place, which is harmless. A longer one frees
the string's buffer, which the other thread may be about to write to or to free. The process then dies, now and then,
with a message such as "malloc(): unaligned tcache chunk detected".

Of the collectives that our operators cause, only the functional all-gather has a long name, ALLGATHER_COALESCED. Its
`out=` form runs as ALLGATHER, and gives the same result. DTensor also gathers in backward passes and in compiled
graphs, where no caller can choose the form, so the operator gets a CPU kernel that does.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from .torch_private import all_gather_into, compile_time, register_cpu_all_gather


def _flat(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor's memory as a vector of real numbers. The `out=` form takes no 0-d or complex one."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(-1)


def _all_gather(tensor: Tensor, group_size: int, group: Any) -> Tensor:
    """Start to gather every process's tensor, and return the buffer that joins them along the first axis."""
    rows, *other_sizes = tensor.shape or (1,)
    gathered = tensor.new_empty(group_size * rows, *other_sizes)
    all_gather_into(_flat(gathered), _flat(tensor.contiguous()), group_size, group)
    return gathered


@cache
def _register_once() -> None:
    register_cpu_all_gather(_all_gather)


@compile_time
def avoid_all_gather_race() -> None:
    """Make every later functional all-gather of CPU tensors in this process take the safe form."""
    _register_once()
