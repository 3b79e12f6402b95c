"""Importing a class that the user names as module:Class."""

import pkgutil
from typing import TypeVar

from fastvqa.utils.errors import InputError

T = TypeVar("T")


def import_class(path: str, base: type[T]) -> type[T]:
    """Import the class that `path` names as module:Class, and refuse anything that is not a subclass of `base`."""
    try:
        imported = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{path} cannot be imported: {error}") from error
    if not (isinstance(imported, type) and issubclass(imported, base)):
        public_package = base.__module__.rpartition(".")[0]
        raise InputError(f"{path} must be a subclass of {public_package}.{base.__name__}")
    return imported
