"""What a library raises on a user's damaged file, as a message that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastvqa.utils.errors import InputError


@contextmanager
def refusing(where: object, *errors: type[Exception], problem: str = "is cut off or damaged") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except errors as error:
        raise InputError(f"{where} {problem}: {error}") from error
