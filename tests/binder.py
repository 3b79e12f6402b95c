"""Triton's own binder, which gives a launch its types. The interpreter leaves it out, and so ignores annotations."""

from functools import cache
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0, get_current_stream=lambda _: 0
)
_BITS = {"i32": 32, "i64": 64}


@cache
def _never_compiled(jitted):
    """A function like this one, with no build yet, whether or not Triton is interpreting."""
    if not isinstance(jitted, JITFunction):
        return JITFunction(jitted.fn, **jitted.kwargs)
    return JITFunction(jitted.fn, do_not_specialize=jitted.do_not_specialize, debug=jitted.debug)


def _carries(kind, value):
    if kind in _BITS:
        return isinstance(value, int) and -(2 ** (_BITS[kind] - 1)) <= value < 2 ** (_BITS[kind] - 1)
    return kind != "fp32" or isinstance(value, int | float)


def bind(jitted, arguments, options):
    """Raises if an argument's type cannot carry its value. Launches with the same result share a build."""
    function, found = _never_compiled(jitted), {}

    def skip_the_compiler(*, compile, **_):
        found.update(compile)
        return True

    with mock.patch.object(triton.runtime.driver, "_active", _DRIVER), triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = skip_the_compiler
        function.warmup(*arguments, grid=None, **options)
    for name, value in (dict(zip(function.arg_names, arguments, strict=False)) | options).items():
        if name in found["signature"] and not _carries(found["signature"][name], value):
            raise TypeError(f"{function.__name__}: {name} is {found['signature'][name]}, which cannot carry {value}")
    return function.__name__, found["key"]


def builds(kernel, arguments, options):
    """What a first launch of one of our kernels would compile, as a key for each build."""
    if not kernel.configs:
        return {bind(kernel.function, arguments, options)}
    return {bind(kernel.function.fn, arguments, options | config.all_kwargs()) for config in kernel.configs}
