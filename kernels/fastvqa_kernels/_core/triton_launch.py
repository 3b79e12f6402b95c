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
    """A launch's options. Without maxnreg, ptxas spills a few registers to fit one more block on a multiprocessor."""
    return {"num_warps": count, "maxnreg": min(255, 2048 // count)}


def config(warp_count: int, stages: int, **blocks: int) -> Any:
    return triton.Config(blocks, num_stages=stages, **warps(warp_count))


@dataclass(frozen=True)
class Kernel:
    """Launched as Triton's own kernels are: `kernel[grid](*arguments, **options)`."""

    function: Any  # Triton's jitted function, or its autotuner
    narrow: dict[int, str]  # the place and the name of each 32-bit argument
    configs: Sequence[Any] = ()  # among which the autotuner chooses

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, *arguments: Any, **options: Any) -> None:
        for place, name in self.narrow.items():  # Triton's launcher would keep the low bits in silence
            if (value := arguments[place] if place < len(arguments) else options[name]) > MAX_INT32:
                raise ValueError(f"the triton back end takes axes of less than 2³¹ entries, and {name} is {value:,}")
        options["sanitize_overflow"] = False  # or `checked` would also check all integer arithmetic
        if _compiling_only.get():
            self.function.warmup(*arguments, grid=grid, **options)
            return
        try:
            self.function[grid](*arguments, **options)
        except InterpreterError as error:
            raise RuntimeError(str(error)) from error

    def tuned(self, configs: list[Any], key: Sequence[str]) -> "Kernel":
        """This kernel under the config that is fastest for each `key`. Triton keeps the choice beside its builds."""
        tuner = triton.autotune(configs[:1] if INTERPRETED else configs, key=list(key), cache_results=True)
        return replace(self, function=tuner(self.function), configs=configs)


def kernel(
    *, aligned: Sequence[str] = (), unaligned: Sequence[str] = (), checked: bool = False
) -> Callable[[Callable[..., None]], Kernel]:
    """triton.jit for a function that the host launches. Its annotations are its arguments' types:

        int         32 bits: the length of an axis
        tl.int64    a stride, or a count of elements
        float       32 bits, and never None
        tl.tensor   a pointer, or whatever may be None

    Triton would build a kernel again whenever an integer starts or stops being 1 or a multiple of 16. Here only the
    `aligned` ones do that: widths that make loads wide, and that the batch does not change. A pointer's alignment
    makes a new build too, except for the `unaligned` ones, which may be one row of a batch's tensor. A kernel that
    calls `require` must be `checked`.
    """

    def declare(function: Callable[..., None]) -> Kernel:
        types = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
        integers = {name for name, kind in types.items() if kind is int or kind is tl.int64}
        if unknown := {*aligned, *unaligned} - set(types):
            raise TypeError(f"{function.__name__} has no argument {', '.join(sorted(unknown))}")
        jitted = triton.jit(function, do_not_specialize=[*integers - set(aligned), *unaligned], debug=checked)
        return Kernel(jitted, {place: name for place, name in enumerate(types) if types[name] is int})

    return declare


class _ZeroedAllocations(TorchFunctionMode):
    """What a skipped kernel leaves unwritten reads as 0, which is in range for any index or probability.

    A backward pass runs outside this mode, as `backward` is itself one of the functions that it wraps.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, Tensor.new_empty):
            result.detach().zero_()
        return result


def compile_ahead(run: Callable[[], object]) -> None:
    token = _compiling_only.set(True)
    try:
        with (
            ThreadPoolExecutor(os.cpu_count()) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),  # the real launch raises them, or its tuner skips them
            torch.autograd.set_multithreading_enabled(False),  # autograd's own threads would not see this context
            torch.compiler.set_stance("force_eager"),  # or torch.compile would build for this one pass
            _ZeroedAllocations(),
        ):
            run()
    finally:
        _compiling_only.reset(token)
