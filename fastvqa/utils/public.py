"""The one kind of error that a function of the public API raises for what the user can put right."""

import inspect
from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

from fastvqa.utils.errors import FileError, InputError

P = ParamSpec("P")
T = TypeVar("T")


def raises_input_errors(further_keywords: Collection[str] | None = ()) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes a function raise `InputError` for arguments that it does not take, and for files that the system refuses.

    `further_keywords` are those that its `**` parameter takes. With None, the function checks them itself.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        named = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

        @wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            if further_keywords is not None:
                _refuse_unknown(function.__name__, keywords, [*named, *further_keywords])
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise InputError(f"{function.__name__}: {error}") from None
            try:
                return function(*arguments, **keywords)
            except InputError:
                raise
            except OSError as error:
                raise FileError.of(error) from error

        return checked

    return decorate


def _refuse_unknown(function: str, given: Collection[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise InputError(f"{function} has no keyword {name!r}; {hint}")
