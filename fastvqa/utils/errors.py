"""The exceptions whose messages are meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user can put right. Commands print the message without a traceback."""


class Stopped(KeyboardInterrupt):
    """A signal ended the work."""

    def __init__(self, signal: int, message: str = "stopped") -> None:
        super().__init__(message)
        self.signal = signal


def one_line(error: BaseException) -> str:
    """A library's error, for quoting in a message. Compilers put the cause last."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}"


@contextmanager
def refusing(where: object, *errors: type[Exception], problem: str = "is cut off or damaged") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except errors as error:
        raise InputError(f"{where} {problem}: {error}") from error
