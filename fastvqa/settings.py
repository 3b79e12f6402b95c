"""How a setting is declared, and the settings that every run has. Methods and backbones declare their own.

Each setting is a flag of `fastvqa.train`, a key of its TOML config file and a key of run.json. A preset is a set of
defaults: `paper` has those of the papers, and `small` has those that suit small data sets.

`fastvqa.engine.plugins.resolve` gives a new run its values. Each of these overrides those before it:

1. the `Setting`'s own default, under the preset;
2. the `Configurable.defaults` of the backbone, and then those of the method;
3. the settings that describe the model, from the run that `--init-from` names;
4. the config file;
5. the flags or keywords.

The last three are merged by `layered`. In the help texts, a group is the questions about one image or related images.
"""

import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastvqa.utils.errors import InputError

MIN_PAPER_QUESTIONS = 100_000  # with fewer training questions, the default preset is `small`
ENSEMBLE_METHOD = "glen"
ADAM_BETA2 = 0.999
_MAX_NUMBER = 1e38  # of any setting, so that float32 holds it


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting: its default, its help text and the values that it may take.

    Attributes:
        default: Also gives the setting's type: bool, int, float, str, or a tuple for a list of numbers.
        help: What `--help` says of it.
        low: The smallest value of a number.
        high: The largest value of a number.
        choices: The values that a text may have. They are matched without regard to case.
        small: The default under the `small` preset, where that differs.
        earlier: For a setting of your own, its value in runs that were stored before it existed. If None, the default.
        retired: If set, it has no flag, and only a stored run can have another value than the default.
    """

    default: Any
    help: str
    low: float = 0
    high: float = math.inf
    choices: tuple[str, ...] = ()
    small: Any = None
    earlier: Any = None
    retired: bool = False

    def default_under(self, preset: str) -> Any:
        """Return the default under this preset."""
        if preset == "small" and self.small is not None:
            return self.small
        return self.default

    def checked(self, name: str, value: Any) -> Any:
        """Return `value` in the setting's own type, or raise an `InputError` that names the flag for `name`."""
        kind = type(self.default)
        if kind is tuple:
            if not isinstance(value, list | tuple):
                raise InputError(f"{flag(name)} must be a list of numbers, got {value!r}")
            return tuple(self._checked_number(name, item, float) for item in value)
        if kind in (int, float):
            return self._checked_number(name, value, kind)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, kind):
            wanted = "true or false" if kind is bool else "text"
            raise InputError(f"{flag(name)} must be {wanted}, got {value!r}")
        if self.choices:
            return self._checked_choice(name, value)
        return value

    def _checked_choice(self, name: str, value: str) -> str:
        for choice in self.choices:
            if choice.lower() == value.lower():
                return choice
        raise InputError(f"{flag(name)} must be one of {', '.join(self.choices)}, got {value!r}")

    def _checked_number(self, name: str, value: Any, kind: type) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        has_right_type = type(value) in (int, kind)  # an int may stand for a float, and a bool for neither
        if has_right_type and self.low <= value <= min(self.high, _MAX_NUMBER):
            return kind(value)
        wanted = "a whole number" if kind is int else "a number"
        if self.high == math.inf:
            raise InputError(f"{flag(name)} must be {wanted} of at least {self.low:,}, got {value!r}")
        raise InputError(f"{flag(name)} must be {wanted} from {self.low:,} to {self.high:,}, got {value!r}")


Options = dict[str, Setting | None]  # the type of `Configurable.options`


class DefaultContext(NamedTuple):
    """What a default may depend on. A function in `Configurable.defaults` is given one.

    Attributes:
        preset: "paper" or "small".
        training_questions: Their number.
        choices: The settings that the user gave, by name. It is unrelated to `Setting.choices`.
        has_hub_encoder: Whether the images went through an encoder that was downloaded.
    """

    preset: str
    training_questions: int
    choices: Mapping[str, Any]
    has_hub_encoder: bool = False


class Settings(SimpleNamespace):
    """The values of one run's settings, as attributes. `vars(settings)` gives them all."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the run has no setting {name!r}; a method or backbone declares its own in `options`")

    def replace(self, **changes: Any) -> "Settings":
        """Return a copy with these values changed. They are not checked."""
        return Settings(**vars(self) | changes)

    @property
    def is_ensemble(self) -> bool:
        """Whether the run trains GLEN, an ensemble of several members."""
        return self.method == ENSEMBLE_METHOD

    @property
    def member_method(self) -> str:
        """The method whose heads and loss are trained: that of the ensemble's members, or else the run's own."""
        return self.member if self.is_ensemble else self.method


class Configurable:
    """A class with settings: a method or a backbone. A subclass adds to both tables of its parents.

    Attributes:
        options: The settings that it declares. None takes away one that a parent has.
        defaults: Its defaults for any setting. Each is a value; or a value for each preset, as in
            `{"lr": {"paper": 1e-4, "small": 1e-3}}`; or a function of a `DefaultContext` that returns either of
            those, or None for no default.
    """

    options: ClassVar[Options] = {}
    defaults: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def all_options(cls) -> dict[str, Setting]:
        """Return the settings that this class and its parents declare."""
        return {name: setting for name, setting in cls._inherited("options").items() if setting}

    @classmethod
    def defaults_in(cls, context: DefaultContext) -> dict[str, Any]:
        """Return the defaults that this class and its parents give in this context."""
        values = {}
        for name, default in cls._inherited("defaults").items():
            if callable(default):
                default = default(context)
            if isinstance(default, dict):
                default = default.get(context.preset)
            if default is not None:
                values[name] = default
        return values

    @classmethod
    def superseded_settings(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
        """Return the names of the settings in `base` that no longer apply, given `overrides`. `layered` drops them."""
        return set()

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        """Raise `InputError` if values that are each valid do not go together. It is called for a new run."""

    @classmethod
    def _inherited(cls, table: str) -> dict[str, Any]:
        """Merge the class attribute of this name over all parents. A subclass overrides its parents."""
        merged: dict[str, Any] = {}
        for parent in reversed(cls.__mro__):
            merged.update(vars(parent).get(table, {}))
        return merged


# The settings that every run has.
GENERAL = {
    "method": Setting("rmlvqa", "baseline, focal, adavqa, rmlvqa, glen, or your own as module:Class"),
    "backbone": Setting("updn", "a built-in backbone, a transformers model's name or folder, or module:Class"),
    "preset": Setting(
        "paper",
        f"which defaults apply; paper from {MIN_PAPER_QUESTIONS:,} training questions",
        choices=("paper", "small"),
    ),
    "seed": Setting(0, "seed of the weights, the order and the noise", high=2**31 - 1),
    "calibration": Setting(
        "correctness",
        "how confidence is fitted on val; correctness gives the chance of being right, and the rest are the papers'",
        choices=("correctness", "temperature", "none", "vector", "selector"),
    ),
    "memory": Setting(False, "add a retrieval head for rare answers, if val gains by it", small=True),
    "holdout": Setting(0.1, "fraction of training groups that become val when the data has none", low=0.001, high=0.5),
    "folds": Setting(0, "first cross-validate by group in this many folds, such as 5; 0 for none", high=100),
    "min_answer_count": Setting(9, "training questions that an answer needs to become a class", low=1, small=1),
    "min_word_groups": Setting(
        3, "groups that must use a word, word pair or question type for the model to keep it", low=1
    ),
    "init_from": Setting("", "a finished run from whose weights this one starts"),
    "epochs": Setting(30, "passes over the training questions", low=1, high=100_000),
    "keep": Setting(
        "last",
        "which epoch becomes the model; under best, an earlier one must lead on val by over a standard error",
        choices=("best", "last"),
        small="best",
    ),
    "batch_size": Setting(512, "questions per optimiser step, over all processes", low=1, high=65_536, small=64),
    "accumulate": Setting(1, "parts in which a batch is computed, to save memory", low=1, high=65_536),
    "batches": Setting(
        "shuffled",
        "the order of questions; grouped keeps an image's together, which is faster but can change accuracy",
        choices=("shuffled", "grouped"),
    ),
    "optimiser": Setting(
        "adamax",
        "the update rule; the apex ones need NVIDIA's apex",
        choices=("adamax", "adamw", "apex-adam", "apex-lamb"),
    ),
    "lr": Setting(2e-3, "learning rate"),
    "pretrained_lr": Setting(2e-5, "learning rate of a backbone's pretrained weights"),
    "weight_decay": Setting(0.01, "decay of weight matrices; Adamax has none"),
    "adam_beta2": Setting(ADAM_BETA2, "β₂ of any optimiser but Adamax", high=0.99999),
    "warmup": Setting(0.0, "fraction of the steps over which the learning rate rises", high=1),
    "warmup_from": Setting(0.0, "fraction of the learning rate at which warm-up starts", high=1),
    "schedule": Setting(
        "constant", "the learning rate after warm-up", choices=("constant", "linear", "cosine", "steps")
    ),
    "decay_at": Setting((), "fractions of training at which --schedule steps lowers the rate", high=1),
    "decay_by": Setting(0.1, "what --schedule steps multiplies the rate by each time", high=1),
    "clip": Setting(0.25, "largest gradient norm of each member; 0 turns clipping off"),
    "hashed_dropout": Setting(True, "on a CPU, dropout takes its masks from a hash, and not from torch", retired=True),
    "precision": Setting(
        "auto",
        "the number format of training; auto is bf16 where native, fp16 on older GPUs, else fp32",
        choices=("auto", "fp32", "bf16", "fp16"),
    ),
}


def flag(name: str) -> str:
    """Return the command-line flag of a setting, as in `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `module:Class`, by which users name their own method or backbone."""
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def checked_values(values: Mapping[str, Any], declared: Mapping[str, Setting]) -> dict[str, Any]:
    """Return `values` in their settings' own types. Raise `InputError` for an unknown name or an invalid value."""
    for name in values:
        if name not in declared:
            message = f"there is no setting {name!r}"
            if close := difflib.get_close_matches(name, declared, n=1):
                message += f"; did you mean {close[0]!r}?"
            raise InputError(message)
    return {name: declared[name].checked(name, value) for name, value in values.items()}


def layered(
    base: Mapping[str, Any], overrides: Mapping[str, Any], classes: Iterable[type[Configurable]]
) -> dict[str, Any]:
    """Merge two sets of settings, and drop those of `base` that no longer apply under `overrides`.

    Say that a config file has `schedule = "steps"` and `decay_at = [0.5]`, and the user adds `--schedule cosine`. A
    plain merge would keep `decay_at`, and the run would be refused, since only the steps schedule takes it. Here it is
    dropped. In the same way, one config file serves both a method and the baselines that lack its settings.

    Args:
        base: The settings of lower priority: a config file's, or those of the run that `--init-from` names.
        overrides: The settings of higher priority. All of them are kept.
        classes: Methods and backbones, each of which says which of its own settings no longer apply.
    """
    superseded = set()
    if "schedule" in overrides and overrides["schedule"] != "steps":
        superseded.add("decay_at")
    for configurable in classes:
        superseded |= configurable.superseded_settings(base, overrides)
    kept = {name: value for name, value in base.items() if name not in superseded}
    return kept | dict(overrides)


def check_general_settings(settings: Settings) -> None:
    """Raise `InputError` if values of the `GENERAL` settings do not go together."""
    if settings.folds == 1:
        raise InputError("--folds must be at least 2, or 0 for no cross-validation")
    if bool(settings.decay_at) != (settings.schedule == "steps"):
        raise InputError("--schedule steps and --decay-at go together")
    if settings.optimiser == "adamax" and settings.adam_beta2 != ADAM_BETA2:
        raise InputError("--adam-beta2 does not apply to --optimiser adamax")
    if settings.accumulate > settings.batch_size:
        raise InputError(f"--accumulate {settings.accumulate} is more than --batch-size {settings.batch_size}")
