"""The exceptions whose messages are meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

_MAX_QUOTED_LENGTH = 500


class InputError(ValueError):
    """Something that the user can put right. Commands print the message without a traceback."""


class FileError(OSError, InputError):
    """The system refused to read or write a file, as on a full disk."""

    def __str__(self) -> str:
        if self.filename and self.strerror:
            return f"{self.filename}: {self.strerror}"
        return super().__str__()

    @classmethod
    def of(cls, error: OSError) -> "FileError":
        """Return a `FileError` with the number, the reason and the file of `error`."""
        if error.strerror:
            return cls(error.errno, error.strerror, error.filename)
        return cls(str(error))


class Stopped(KeyboardInterrupt):
    """A signal, whose number is in `signal`, ended the work."""

    def __init__(self, signal: int, message: str = "stopped") -> None:
        super().__init__(message)
        self.signal = signal


def one_line(error: BaseException) -> str:
    """Return a library's error as one line, for quoting in a message."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[-_MAX_QUOTED_LENGTH:]}"  # compilers put the cause last


@contextmanager
def as_input_error(where: object, *errors: type[Exception], problem: str = "is cut off or damaged") -> Iterator[None]:
    """Turn any of `errors` that the block raises into an `InputError` that reads "<where> <problem>: <error>"."""
    try:
        yield
    except InputError:
        raise
    except errors as error:
        raise InputError(f"{where} {problem}: {error}") from error
