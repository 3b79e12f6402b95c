"""What the public API owes its callers: one kind of error for bad input, and no change to torch's generators."""

import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from fastvqa.utils.errors import FileError, InputError

P = ParamSpec("P")
T = TypeVar("T")


def preserved_generators(device: str | torch.device | None) -> AbstractContextManager[None]:
    """Return a context that restores torch's global random generators on leaving, and changes no draw within it.

    The GPUs' generators are included unless `device` is the CPU. None stands for a device that is yet to be chosen.
    """
    may_use_gpu = str(device) != "cpu" and torch.cuda.is_available()
    gpus = torch.cuda.device_count() if may_use_gpu else 0
    return torch.random.fork_rng(devices=range(gpus), device_type="cuda")


def raises_input_errors(further_keywords: Collection[str] | None = ()) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return the decorator of a function of `fastvqa.api`.

    The function then raises `InputError` for arguments that it does not take, and for files that the system refuses.
    It also leaves torch's generators as it found them, on the CPU and on any GPU that its `device` may name.

    Args:
        further_keywords: Those that the function's `**` parameter takes. With None, it checks them itself.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        named = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

        @wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            if further_keywords is not None:
                _refuse_unknown(function.__name__, keywords, [*named, *further_keywords])
            try:
                given = signature.bind(*arguments, **keywords).arguments
            except TypeError as error:
                raise InputError(f"{function.__name__}: {error}") from None
            device = given.get("device") if "device" in named else "cpu"
            try:
                with preserved_generators(device):
                    return function(*arguments, **keywords)
            except InputError:
                raise
            except OSError as error:
                raise FileError.of(error) from error

        return checked

    return decorate


def _refuse_unknown(function: str, given: Collection[str], known: list[str]) -> None:
    """Raise `InputError` for the first keyword that is not known, with the nearest one that is."""
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise InputError(f"{function} has no keyword {name!r}; {hint}")
