"""Methods: the heads, losses and probabilities on top of a backbone. GLEN is an ensemble of any of them."""

from fastvqa.data.batch import Batch
from fastvqa.methods.adavqa import AdaVQA
from fastvqa.methods.baseline import Baseline, Focal
from fastvqa.methods.method import Method
from fastvqa.methods.rmlvqa import RMLVQA
from fastvqa.settings import ENSEMBLE_METHOD, Setting, is_import_path
from fastvqa.utils.errors import InputError
from fastvqa.utils.imports import import_class

__all__ = ["METHODS", "Baseline", "Batch", "Method", "Setting", "method_class"]

METHODS: dict[str, type[Method]] = {"baseline": Baseline, "focal": Focal, "adavqa": AdaVQA, "rmlvqa": RMLVQA}


def method_class(name: str) -> type[Method]:
    """Return the built-in method of this name, or import the one that `module:Class` names.

    Raises:
        InputError: If there is no such method. "glen" is none, since it names an ensemble of another method.
    """
    if is_import_path(name):
        return import_class(name, Method)
    if name == ENSEMBLE_METHOD:
        raise InputError(f"--member cannot be {name} itself; choose from {', '.join(METHODS)} or module:Class")
    if name not in METHODS:
        raise InputError(
            f"there is no method {name!r}; choose from {', '.join(METHODS)}, {ENSEMBLE_METHOD} or module:Class"
        )
    return METHODS[name]
