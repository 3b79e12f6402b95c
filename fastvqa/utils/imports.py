"""Importing a class that the user names as module:Class."""

import pkgutil
from typing import TypeVar

from fastvqa.utils.errors import InputError

T = TypeVar("T")


def import_class(path: str, base: type[T]) -> type[T]:
    try:
        imported = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{path} cannot be imported: {error}") from error
    if not (isinstance(imported, type) and issubclass(imported, base)):
        raise InputError(f"{path} must be a subclass of {base.__module__.rpartition('.')[0]}.{base.__name__}")
    return imported
