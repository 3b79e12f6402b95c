"""How a Triton kernel is declared, launched, tuned and compiled ahead of its first launch."""

import inspect
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.runtime.errors import InterpreterError

from .triton_common import INTERPRETED

MAX_INT32 = 2**31 - 1
_compiling_only = ContextVar("compiling_only", default=False)


def warps(count: int) -> dict[str, int]:
    """Return the launch options for so many warps.

    Without `maxnreg`, ptxas spills a few registers to fit one more block on a multiprocessor.
    """
    return {"num_warps": count, "maxnreg": min(255, 2048 // count)}


def config(warp_count: int, stages: int, **blocks: int) -> Any:
    """Return one candidate for the autotuner: a number of warps, of pipeline stages, and block sizes by name."""
    return triton.Config(blocks, num_stages=stages, **warps(warp_count))


@dataclass(frozen=True)
class Kernel:
    """A Triton kernel with checked launches. Launch it as Triton's own: `kernel[grid](*arguments, **options)`."""

    function: Any  # Triton's jitted function, or its autotuner
    narrow: dict[int, str]  # the names of the 32-bit integer arguments, by position
    configs: Sequence[Any] = ()  # among which the autotuner chooses

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, *arguments: Any, **options: Any) -> None:
        """Launch the kernel, or within `compile_ahead` only compile it."""
        for position, name in self.narrow.items():
            value = arguments[position] if position < len(arguments) else options[name]
            if value > MAX_INT32:  # Triton's launcher would silently keep the low bits
                raise ValueError(f"the triton back end takes axes of less than 2³¹ entries, and {name} is {value:,}")
        options["sanitize_overflow"] = False  # otherwise a `checked` kernel also checks all integer arithmetic
        if _compiling_only.get():
            self.function.warmup(*arguments, grid=grid, **options)
            return
        try:
            self.function[grid](*arguments, **options)
        except InterpreterError as error:
            raise RuntimeError(str(error)) from error

    def tuned(self, configs: list[Any], key: Sequence[str]) -> "Kernel":
        """Return this kernel, autotuned: it uses the fastest of `configs` for each value of the arguments in `key`.

        Triton stores the choice on disk beside its builds. The interpreter always uses the first config.
        """
        candidates = configs[:1] if INTERPRETED else configs
        tuner = triton.autotune(candidates, key=list(key), cache_results=True)
        return replace(self, function=tuner(self.function), configs=configs)


def kernel(
    *, aligned: Sequence[str] = (), unaligned: Sequence[str] = (), checked: bool = False
) -> Callable[[Callable[..., None]], Kernel]:
    """Return a decorator that does what `triton.jit` does, for a function that the host launches.

    The function's annotations are its arguments' types:

        int         32 bits: the length of an axis
        tl.int64    a stride, or a count of elements
        float       32 bits, and never None
        tl.tensor   a pointer, or whatever may be None

    Triton would build a kernel again whenever an integer starts or stops being 1 or a multiple of 16, and whenever a
    pointer starts or stops being aligned. The first two arguments limit that.

    Args:
        aligned: The only integers that may cause a new build. Name the widths that make loads wide, and that do not
            change with the batch.
        unaligned: The pointers that cause no new build. Name those that may point at one row of a batch's tensor.
        checked: Whether device asserts are compiled in. A kernel that calls `require` needs them.
    """

    def declare(function: Callable[..., None]) -> Kernel:
        types = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
        integers = {name for name, kind in types.items() if kind is int or kind is tl.int64}
        unknown = {*aligned, *unaligned} - set(types)
        if unknown:
            raise TypeError(f"{function.__name__} has no argument {', '.join(sorted(unknown))}")
        jitted = triton.jit(function, do_not_specialize=[*integers - set(aligned), *unaligned], debug=checked)
        narrow = {position: name for position, name in enumerate(types) if types[name] is int}
        return Kernel(jitted, narrow)

    return declare


class _ZeroedAllocations(TorchFunctionMode):
    """A mode that fills every new empty tensor with zeros.

    What a skipped kernel leaves unwritten then reads as 0, which is in range for any index or probability.
    A backward pass runs outside this mode, as `backward` is itself one of the functions that it wraps.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, Tensor.new_empty):
            result.detach().zero_()
        return result


def compile_ahead(run: Callable[[], object]) -> None:
    """Call `run`, and compile the kernels that it launches in parallel threads, without running them."""
    token = _compiling_only.set(True)
    try:
        with (
            ThreadPoolExecutor(os.cpu_count()) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),  # the real launch raises them, or its tuner skips them
            torch.autograd.set_multithreading_enabled(False),  # autograd's own threads would not see this context
            torch.compiler.set_stance("force_eager"),  # otherwise torch.compile would build for this one pass
            _ZeroedAllocations(),
        ):
            run()
    finally:
        _compiling_only.reset(token)
