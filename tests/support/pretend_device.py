"""A pretend CUDA device with real numbers, on which code fails where it would on a GPU for mixing devices.

Every tensor lives on the CPU, and a mark on its storage says that it is on the device. The kernels are the C++
ones, or Triton's in its far slower interpreter. A graph replays recorded calls, and autocast is the CPU's. Streams do
nothing, so no race between them shows.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from triton.runtime.interpreter import GridExecutor

from fastvqa_kernels._core import backends, native
from tests.support.replay import Graph

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
MEMORY = 80 << 30  # bytes
PLACE = {"device": CUDA, "is_cuda": True, "is_cpu": False}
MOVES = {"to", "cpu", "cuda", "type_as"}
ACROSS_DEVICES = {"copy_", "fill_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
WAITS = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
CUDNN_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class DeviceFault(BaseException):
    """Not an Exception, so that no fallback to a plainer step can hide it."""


def _tensors(*values):
    """Every call comes through here, so it avoids torch's slower tree_leaves."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(*value)
    return found


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_device", False)


def put_on_device(value):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(value):
            tensor.untyped_storage().on_device = True
    return value


def _kind(value):
    """The kind of device that an argument names, if it names one."""
    if isinstance(value, Tensor):
        return "cuda" if on_device(value) else "cpu"
    return str(value).partition(":")[0] if isinstance(value, str | torch.device) else None


def _for_the_cpu(value):
    return CPU if not isinstance(value, Tensor) and _kind(value) == "cuda" else value


class Placement(TorchFunctionMode):
    """Marks each call's results, and refuses what CUDA refuses."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("device", "_parse_to") or name in ACROSS_DEVICES:
            return func(*args, **kwargs)
        if name in MOVES:
            return self._move(func, name, args, kwargs)
        if name in ("pin_memory", "record_stream"):
            if on_device(args[0]) != (name == "record_stream"):
                raise DeviceFault(f"{name} of a tensor on {_kind(args[0])}")
            return args[0].clone() if name == "pin_memory" else None

        tensors, pinned = _tensors(*args, *kwargs.values()), kwargs.pop("pin_memory", False)
        ends_on_device = reads_device = any(map(on_device, tensors))
        if kwargs.get("device") is not None:
            ends_on_device, kwargs["device"] = _kind(kwargs["device"]) == "cuda", _for_the_cpu(kwargs["device"])
        elif reads_device:
            self._check(name, args, tensors)
        if ends_on_device and (pinned or kwargs.get("generator") is not None):
            raise DeviceFault(f"{name} on the device takes neither pin_memory nor a generator of the CPU")
        with _device_autocast() if ends_on_device else nullcontext():
            result = func(*args, **kwargs)
        if name in ("as_tensor", "asarray") and ends_on_device != reads_device:
            result = result.clone()
        return put_on_device(result) if ends_on_device else result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in PLACE and on_device(tensor):
            return PLACE[name]
        return put_on_device(getter(tensor)) if name == "grad" and on_device(tensor) else getter(tensor)

    def _move(self, func, name, args, kwargs):
        tensor, *options = args
        named = [name if name in ("cpu", "cuda") else None, *map(_kind, [*options, *kwargs.values()])]
        there = next(filter(None, named), _kind(tensor)) == "cuda"
        kwargs = {key: _for_the_cpu(value) for key, value in kwargs.items()}
        result = tensor if name == "cuda" else func(*map(_for_the_cpu, args), **kwargs)
        if there != on_device(tensor):
            self._wait(f"{name} between the host and the device")
            result = result.clone() if result is tensor else result
        return put_on_device(result) if there else result

    def _check(self, name, args, tensors):
        """Of a call that reads the device."""
        if name in ("numpy", "__array__"):
            raise DeviceFault("NumPy cannot read a tensor on the device")
        if name in WAITS:
            self._wait(name)
        if name in CUDNN_RECURRENT and torch.is_autocast_enabled("cuda"):
            raise DeviceFault(f"under autocast, cuDNN runs {name} in float16, whichever precision was asked for")
        if name in ("__getitem__", "__setitem__") and on_device(args[0]):
            return  # indices and values may come from the host
        writes_to_host = name.endswith("_") and not name.endswith("__") and not on_device(tensors[0])
        if writes_to_host or any(tensor.dim() and not on_device(tensor) for tensor in tensors):  # a scalar may cross
            raise DeviceFault(f"{name} mixes tensors on the host and on the device")

    def _wait(self, what):
        if self.device.is_capturing():
            raise DeviceFault(f"{what} cannot be part of a graph")


def _device_autocast():
    enabled = torch.is_autocast_enabled("cuda")
    if not (enabled or torch.is_autocast_enabled("cpu")):
        return nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype("cuda"), enabled, cache_enabled=False)


class Stream(torch.Stream):
    """And an event, too."""

    device = CUDA

    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, CPU)

    def wait_stream(self, stream): ...
    def wait_event(self, event): ...
    def synchronize(self): ...

    def is_capturing(self):
        return torch.cuda.is_current_stream_capturing()

    def record_event(self):
        return self


class Current(nullcontext):
    """Stands in for the contexts that choose a device or a stream."""

    def __init__(self, choice):
        super().__init__()


class PretendDevice(ExitStack):
    """Within its `with` block, torch finds one GPU, in this thread and in those that start there."""

    def __init__(self, interpreted=False, free_bytes=MEMORY, capability=(9, 0)):
        super().__init__()
        self.interpreted, self.free_bytes = interpreted, free_bytes
        self.capability = capability
        self._capturing_thread = None
        self.launches = 0

    def __enter__(self):
        self._answer_for_the_driver()
        self._wrap(threading.Thread, "run", self._in_a_thread)
        self._wrap(BackwardCFunction, "apply", self._backward)
        self._wrap(GridExecutor, "__call__", self._launch)
        if not self.interpreted:
            native.load_cpu()  # which only the choice of the cpu back end would do
            self._wrap(backends, "backend_for", _cpu_for_triton)
        self.enter_context(Placement(self))
        return self

    def _answer_for_the_driver(self):
        idle = "set_device", "synchronize", "set_sync_debug_mode", "graph_pool_handle", "empty_cache"
        answers = dict.fromkeys(idle) | {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_capability": self.capability,
            "is_bf16_supported": self.capability >= (8, 0),
            "mem_get_info": (self.free_bytes, MEMORY),
            "current_stream": Stream(),
        }
        cuda = {name: _returning(answer) for name, answer in answers.items()}
        cuda |= dict.fromkeys(("device", "device_of", "stream"), Current)
        cuda |= {"Stream": Stream, "CUDAGraph": Graph, "graph": self._capture}
        generator = torch.Generator()  # the GPU's own, which can be seeded and restored, though nothing draws from it
        cuda["manual_seed"] = generator.manual_seed
        cuda["get_rng_state"] = lambda device=0: generator.get_state()
        cuda["set_rng_state"] = lambda state, device=0: generator.set_state(state)
        self.enter_context(mock.patch.multiple(torch.cuda, is_current_stream_capturing=self.is_capturing, **cuda))
        self.enter_context(mock.patch.object(torch.accelerator, "current_stream", cuda["current_stream"]))
        self.enter_context(mock.patch.object(torch.nn.RNNBase, "flatten_parameters", _returning(None)))

    def is_capturing(self):
        return self._capturing_thread is threading.current_thread()

    def _wrap(self, owner, name, wrapper):
        original = getattr(owner, name)
        self.enter_context(mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    def _in_a_thread(self, run, thread):
        with Placement(self):
            run(thread)

    def _backward(self, apply, context, *gradients):
        """Autograd's own nodes run out of the mode's sight, so their results get their mark here."""
        if not any(map(on_device, _tensors(context.saved_tensors))):
            return apply(context, *gradients)
        with Placement(self):
            return apply(context, *put_on_device(gradients))

    def _launch(self, launch, kernel, *args, **kwargs):
        if torch._C._is_torch_function_mode_enabled() and not all(map(on_device, _tensors(*args, *kwargs.values()))):
            raise DeviceFault(f"{kernel.fn.__name__} is given a tensor on the host")
        if isinstance(graph := _get_current_dispatch_mode(), Graph):  # a launch outside any operator
            graph.calls.append((partial(launch, kernel), args, kwargs, None))
        self.launches += 1
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            launch(kernel, *args, **kwargs)

    @contextmanager
    def _capture(self, graph, **options):
        graph.replay = partial(_unwatched, graph.replay)
        self._capturing_thread = threading.current_thread()
        try:
            with graph:
                yield
        finally:
            self._capturing_thread = None


def real_or_pretend_gpu():
    """For a test that `make gpu` runs on the real one."""
    return nullcontext() if torch.cuda.is_available() else PretendDevice()


def assert_close_figures(found, expected):
    if isinstance(expected, dict | list):
        assert len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close_figures(found[key], expected[key])
    else:
        assert found == pytest.approx(expected, abs=1e-3)


def _cpu_for_triton(backend_for, tensor):
    """The operators' own choice. `fk.backend_for` still tells the engine "triton"."""
    name = backend_for(tensor)
    return "cpu" if name == "triton" else name


def _unwatched(replay):
    with torch._C.DisableTorchFunction():
        replay()


def _returning(answer):
    return lambda *arguments, **options: answer
