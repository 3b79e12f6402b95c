"""The exceptions whose messages are meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user can put right. Commands print the message without a traceback."""


class FileError(OSError, InputError):
    """The system refused to read or write a file, as on a full disk."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}" if self.filename and self.strerror else super().__str__()

    @classmethod
    def of(cls, error: OSError) -> "FileError":
        """Returns `error` as one of these."""
        return cls(error.errno, error.strerror, error.filename) if error.strerror else cls(str(error))


class Stopped(KeyboardInterrupt):
    """A signal ended the work."""

    def __init__(self, signal: int, message: str = "stopped") -> None:
        super().__init__(message)
        self.signal = signal


def one_line(error: BaseException) -> str:
    """A library's error, for quoting in a message. Compilers put the cause last."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}"


@contextmanager
def as_input_error(where: object, *errors: type[Exception], problem: str = "is cut off or damaged") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except errors as error:
        raise InputError(f"{where} {problem}: {error}") from error
