"""Lists what a piece of code would launch on a GPU, with no GPU.

    with dry_run() as trace:
        loss(x, weight).backward()
    assert len(trace.operations) <= 8 and not trace.host, trace

The code takes CPU tensors and the Triton back end. Triton kernels and matrix products do not run, and leave zeros.
Tensors on the meta device hold no memory, so they may have any size, and take the branches that CUDA tensors take.
launcher.py compiles and launches `trace.launches`.

A library call counts as the launches that its CUDA kernel usually makes. Not seen: a reduction that cuBLAS adds to a
product, casts that only CUDA's autocast makes, and `.to(device)` of a tensor that was made before the dry run. The
bytes are those of tensors: they leave out the allocator's rounding, and the libraries' own workspaces.
"""

import importlib
import sys
import traceback
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
import torch.utils._device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fastvqa_kernels as fk
from fastvqa_kernels._core import backends
from fastvqa_kernels.hashed_dropout import op as hashed_dropout

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_LAUNCH = ALLOCATIONS | {"_unsafe_view", "resize_", "set_", "record_stream", "is_same_size", "_local_scalar_dense"}
PRODUCTS = {"mm", "addmm", "addmm_", "_addmm_activation", "bmm", "baddbmm", "baddbmm_"}
# These fill or copy their result, and then write a part of it.
TWO_LAUNCHES = {
    "constant_pad_nd", "embedding_dense_backward", "index_add", "index_copy", "index_fill", "index_put", "masked_fill",
    "nll_loss_backward", "scatter", "scatter_add", "scatter_reduce", "select_backward", "slice_backward", "sort",
}  # fmt: skip


class Pointer(NamedTuple):
    """What Triton's compiler and an autotuner see of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    misalignment: int  # bytes past a multiple of 16

    def stand_in(self):
        return torch.empty(16, dtype=self.dtype)[self.misalignment // self.dtype.itemsize].expand(self.shape)


class Launch(NamedTuple):
    module: str
    kernel: str
    grid: tuple
    arguments: tuple
    options: dict

    def restore(self):
        """The kernel, its arguments and its options."""
        arguments, options = tree_map_only(
            Pointer, Pointer.stand_in, (self.arguments, self.options), is_leaf=lambda value: isinstance(value, Pointer)
        )
        return getattr(importlib.import_module(self.module), self.kernel), arguments, options


@dataclass(repr=False)
class Trace:
    operations: list[str] = field(default_factory=list)  # each device operation, in order
    launches: list[Launch] = field(default_factory=list)  # those that are Triton's
    host: list[str] = field(default_factory=list)  # synchronisations, and copies from or to the host
    unaligned: list[str] = field(default_factory=list)  # products with rows that are no multiple of 16 bytes
    products: list[int] = field(default_factory=list)  # the multiply-adds of each of the library's products
    peak_bytes: int = 0  # the most that the tensors made in the run held at one time

    def __repr__(self):
        lines = [f"{number:4} {name}" for number, name in enumerate(self.operations, 1)]
        lines += [f"host: {name}" for name in self.host] + [f"unaligned: {name}" for name in self.unaligned]
        return "\n".join(lines)


def _caller():
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] not in ("torch", "triton", "unittest"):
            return f"{module}:{line}"
    return "autograd"


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _synchronises(func, args):
    if func.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags


def _is_aligned(matrix):
    """cuBLAS's rule for its fastest kernels: a matrix's address, its stride and its contiguous side."""
    sizes, strides = matrix.shape[-2:], matrix.stride()[-2:]
    lengths = [] if 1 in sizes else [max(strides), sizes[strides.index(min(strides))]]  # a vector takes other kernels
    return matrix.data_ptr() % 16 == 0 and all(length * matrix.element_size() % 16 == 0 for length in lengths)


def _zero_product(func, args, kwargs):
    if func._schema.is_mutable:
        return kwargs.get("out", args[0]).zero_()
    a, b = _tensors(args)[-2:]
    dtype = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)), a.dtype)
    return a.new_zeros(*a.shape[:-1], b.shape[-1], dtype=dtype)


class _Counter(TorchDispatchMode):
    def __init__(self, trace):
        super().__init__()
        self.trace = trace
        self.held = {}  # the bytes of each storage that was made in the run and is still alive

    def _count_bytes(self, inputs, results):
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in results):
            if id(storage) not in given and id(storage) not in self.held:
                self.held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, id(storage))
        self.trace.peak_bytes = max(self.trace.peak_bytes, sum(self.held.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs, keys = func.overloadpacket.__name__, kwargs or {}, torch._C.DispatchKey
        if func.namespace not in ("aten", "fastvqa"):
            if func.namespace not in ("prim", "profiler"):
                self.trace.operations.append(f"{func.name()} at {_caller()}")
            return func(*args, **kwargs)
        made_of_others = keys.CompositeImplicitAutograd if func.namespace == "aten" else keys.CompositeExplicitAutograd
        if func.has_kernel_for_dispatch_key(made_of_others):
            with self:
                return func._op_dk(made_of_others, *args, **kwargs)

        if name in PRODUCTS:
            result = _zero_product(func, args, kwargs)
            self.trace.products.append(result.numel() * _tensors(args)[-1].shape[-2])
        else:
            result = None if name == "_assert_async" else func(*args, **kwargs)
        self._count_bytes(_tensors((args, kwargs)), _tensors(result))
        if name in ALLOCATIONS and not result.is_meta:
            result.untyped_storage().fill_(0)  # no kernel will write it, and 0 is a valid index
        tensors = _tensors(result) or _tensors(args)
        label = f"{name} {list(tensors[0].shape) if tensors else ''} at {_caller()}"
        if _synchronises(func, args) or (name == "lift_fresh" and result.dim()):
            self.trace.host.append(label)
        if func.is_view or torch.Tag.inplace_view in func.tags or name in NO_LAUNCH:
            return result
        if any(tensor.numel() for tensor in tensors):
            copies_first = name == "addmm" and args[0].dim() != 1 and args[0] is not result
            self.trace.operations += [label] * (2 if name in TWO_LAUNCHES or copies_first else 1)
            if name in PRODUCTS and not all(map(_is_aligned, [*_tensors(args)[-2:], result])):
                self.trace.unaligned.append(label)
        return result


def _pointer(tensor):
    return Pointer(tensor.dtype, tuple(tensor.shape), tensor.data_ptr() % 16)


def _recorder(trace):
    def record(kernel, grid, *arguments, **options):
        function = kernel.function.base_fn if kernel.configs else kernel.function.fn
        name = next(name for name, value in vars(sys.modules[function.__module__]).items() if value is kernel)
        if callable(grid):
            grid = grid(options | kernel.configs[0].kwargs if kernel.configs else options)
        described = tree_map_only(torch.Tensor, _pointer, (arguments, options))
        trace.launches.append(Launch(function.__module__, name, grid, *described))
        trace.operations.append(f"{name} at {_caller()}")

    return record


def _noting_the_host(trace, name, function):
    def call(*args, **kwargs):
        if not (name == "as_tensor" and isinstance(args[0], torch.Tensor)):
            trace.host.append(f"{name} at {_caller()}")
        return function(*args, **kwargs)

    return call


def _fused_dropout(x, p=0.5, training=True, inplace=False):
    """Dropout as on CUDA tensors, where it is one kernel."""
    return torch.native_dropout(x, p, True)[0] if training and p > 0 else x


@contextmanager
def dry_run(capability=90):
    from fastvqa_kernels._core.triton_launch import Kernel

    # torch lists, once, the functions that `with torch.device(...)` steers. It must not find a patched one there.
    torch.utils._device._device_constructors()
    trace, modes = Trace(), torch._C._len_torch_dispatch_stack
    is_autocast_enabled = torch.is_autocast_enabled  # which raises for the meta device
    host_calls = [(torch, "tensor"), (torch, "as_tensor")]
    host_calls += [(torch.Tensor, name) for name in ("new_tensor", "tolist", "numpy", "cpu", "pin_memory")]
    patches = [
        (Kernel, "_launch", _recorder(trace)),
        (backends, "capability", lambda device: divmod(capability, 10)),
        *[(owner, name, _noting_the_host(trace, name, getattr(owner, name))) for owner, name in host_calls],
        (torch, "is_autocast_enabled", lambda *device: device != ("meta",) and is_autocast_enabled(*device)),
        (backends, "why_unavailable", lambda *_: None),
        (torch.nn.functional, "dropout", _fused_dropout),
        (hashed_dropout, "_is_hashed", lambda x: False),
        (torch._C, "_len_torch_dispatch_stack", lambda: max(modes() - 1, 0)),  # operators take their eager path
    ]
    with ExitStack() as stack:
        stack.callback(backends._decide.cache_clear)
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        with fk.backend("triton"), _Counter(trace):
            yield trace
