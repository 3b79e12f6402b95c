"""Watches the memory accesses of each launch in Triton's interpreter, for faults that only a GPU would show.

- An access outside the launch's tensors raises before it is made.
- Two programs may not touch one address if either writes it, unless both write the same value.
- Within a program, an address that was written may be read or changed only after a barrier, as threads differ.
- Programs run in a shuffled order, and a masked lane with no `other` holds NaN or 77.

A program that reads an address and then writes it is taken to update it in place. Programs that meet through atomics
are checked for bounds only.
"""

import random
import sys
from typing import NamedTuple

import numpy as np
import torch
from triton.runtime import interpreter


class MemoryFault(Exception):
    pass


class Access(NamedTuple):
    program: int
    barriers: int  # that the program has passed
    addresses: np.ndarray
    values: np.ndarray | None  # of a store
    place: str

    def __str__(self):
        return f"the {'load' if self.values is None else 'store'} at {self.place}"


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _place_in_kernel():
    frame = sys._getframe()
    while frame.f_globals["__name__"].partition(".")[0] == "triton" or frame.f_globals is globals():
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Watch:
    """One launch."""

    def __init__(self, arguments):
        self.spans = [_span(value) for value in arguments if isinstance(value, torch.Tensor) and value.numel()]
        self.accesses, self.program, self.barriers, self.has_atomics = [], -1, 0, False

    def shuffle(self, grid):
        self.order = list(np.ndindex(*grid))
        random.Random(0).shuffle(self.order)

    def next_program(self):
        self.program, self.barriers = self.program + 1, 0
        return self.order[self.program]

    def note(self, pointers, mask, values=None):
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)
        if not (addresses := pointers.data[live]).size:
            return
        stored = None if values is None else np.broadcast_to(values.data, live.shape)[live].astype(np.float64)
        access = Access(self.program, self.barriers, addresses, stored, _place_in_kernel())
        lowest, highest = int(addresses.min()), int(addresses.max())
        if not any(start <= lowest and highest < end for start, end in self.spans):
            raise MemoryFault(f"{access} is out of bounds")
        self.accesses.append(access)

    def check_conflicts(self):
        stores = [access.addresses for access in self.accesses if access.values is not None]
        if self.has_atomics or not stores:
            return
        written = np.sort(np.concatenate(stores))
        accesses = [access for access in self.accesses if _may_overlap(access.addresses, written)]
        addresses = np.concatenate([access.addresses for access in accesses])
        order = addresses.argsort(kind="stable")
        owner = np.repeat(np.arange(len(accesses)), [access.addresses.size for access in accesses])[order]
        values = np.concatenate([np.zeros(a.addresses.size) if a.values is None else a.values for a in accesses])[order]
        program, barriers = np.array([(access.program, access.barriers) for access in accesses]).T
        writes = np.array([access.values is not None for access in accesses])

        earlier, later = _pairs_with_a_store(addresses[order], writes[owner])
        first, second = owner[earlier], owner[later]
        same_value = np.isclose(values[earlier], values[later], rtol=0, atol=0, equal_nan=True)
        matters = ~(writes[first] & writes[second] & same_value)
        apart = program[first] != program[second]
        faults = {
            "race between programs": matters & apart,
            "no barrier": matters & ~apart & writes[first] & (barriers[first] == barriers[second]),
        }
        for fault, found in faults.items():
            if found.any():
                raise MemoryFault(f"{fault}: {accesses[first[found][0]]}, then {accesses[second[found][0]]}")


def _may_overlap(addresses, written):
    return written.searchsorted(addresses.min()) < written.searchsorted(addresses.max(), side="right")


def _pairs_with_a_store(addresses, is_store):
    """Pairs each access with the store to its address before it, and the one after. They come sorted by address."""
    stores, everything = np.flatnonzero(is_store), np.arange(len(addresses))
    before = stores[np.maximum(np.cumsum(is_store) - is_store - 1, 0)]
    after = stores[np.minimum(np.cumsum(is_store), len(stores) - 1)]
    earlier, later = np.concatenate([before, everything]), np.concatenate([everything, after])
    real = (earlier < later) & (addresses[earlier] == addresses[later])
    return earlier[real], later[real]


def _poison(pointers):
    kind = pointers.get_element_ty()
    value = 0x7FC0 if kind.is_bf16() else np.nan if kind.is_floating() else 77  # NumPy holds bfloat16 as its bits
    return interpreter.TensorHandle(np.full(pointers.data.shape, value, interpreter._get_np_dtype(kind)), kind)


class WatchingBuilder(interpreter.InterpreterBuilder):
    """The interpreter's operations, with those that matter here reported to the launch's `watch`."""

    watch: Watch

    def set_grid_dim(self, *grid):
        self.watch.shuffle(grid)
        super().set_grid_dim(*grid)

    def set_grid_idx(self, *_):
        super().set_grid_idx(*self.watch.next_program())

    def create_barrier(self):
        self.watch.barriers += 1

    def create_atomic_rmw(self, *arguments):
        self.watch.has_atomics = True
        return super().create_atomic_rmw(*arguments)

    def create_masked_load(self, pointers, mask, other, *options):
        self.watch.note(pointers, mask)
        if other is None and pointers.data.size > 1:  # for a scalar, the interpreter turns other=0 into None
            other = _poison(pointers)
        return super().create_masked_load(pointers, mask, other, *options)

    def create_masked_store(self, pointers, values, mask, *options):
        self.watch.note(pointers, mask, values)
        return super().create_masked_store(pointers, values, mask, *options)
