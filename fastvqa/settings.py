"""How a setting is declared, and the settings that every run has. Methods and backbones declare their own.

Each setting is a flag of `fastvqa.train`, a key of its TOML file and a key of run.json.
"""

import difflib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastvqa.utils.errors import InputError

MIN_PAPER_QUESTIONS = 100_000  # training questions
ENSEMBLE_METHOD = "glen"
ADAM_BETA2 = 0.999


@dataclass(frozen=True)
class Setting:
    """The default also gives the type: bool, int, float, str, or a tuple for a list of numbers."""

    default: Any
    help: str
    low: float = 0
    high: float = math.inf
    choices: tuple[str, ...] = ()
    small: Any = None  # the default under the `small` preset, where that differs
    earlier: Any = None  # for your own: the value in runs that were stored before it existed; if None, the default
    retired: bool = False  # if set, only a stored run can have another value than the default

    def default_under(self, preset: str) -> Any:
        return self.small if preset == "small" and self.small is not None else self.default

    def checked(self, name: str, value: Any) -> Any:
        """`value` in the setting's own type."""
        kind = type(self.default)
        if kind is tuple:
            if not isinstance(value, list | tuple):
                raise InputError(f"{flag(name)} must be a list of numbers, got {value!r}")
            return tuple(self._number(name, item, float) for item in value)
        if kind in (int, float):
            return self._number(name, value, kind)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value, kind):
            raise InputError(f"{flag(name)} must be {'true or false' if kind is bool else 'text'}, got {value!r}")
        if not self.choices:
            return value
        for choice in self.choices:
            if choice.lower() == value.lower():
                return choice
        raise InputError(f"{flag(name)} must be one of {', '.join(self.choices)}, got {value!r}")

    def _number(self, name: str, value: Any, kind: type) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) not in (int, kind) or not self.low <= value <= min(self.high, 1e38):
            bounds = f"of at least {self.low:,}" if self.high == math.inf else f"from {self.low:,} to {self.high:,}"
            raise InputError(f"{flag(name)} must be a {'whole ' if kind is int else ''}number {bounds}, got {value!r}")
        return kind(value)


Options = dict[str, Setting | None]


class DefaultContext(NamedTuple):
    """What a default may depend on."""

    preset: str
    training_questions: int
    choices: Mapping[str, Any]


class Configurable:
    """A method or a backbone. A subclass adds to both tables of its parents."""

    # Its own settings. None takes away one that a parent has.
    options: ClassVar[Options] = {}
    # Its defaults for any setting: a value; one for each preset, as in {"lr": {"paper": 1e-4, "small": 1e-3}}; or a
    # function of the `DefaultContext`, which gives None where it has no value.
    defaults: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def all_options(cls) -> dict[str, Setting]:
        return {name: setting for name, setting in cls._inherited("options").items() if setting}

    @classmethod
    def defaults_in(cls, context: DefaultContext) -> dict[str, Any]:
        values = {}
        for name, default in cls._inherited("defaults").items():
            value = default(context) if callable(default) else default
            values[name] = value.get(context.preset) if isinstance(value, dict) else value
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def _inherited(cls, table: str) -> dict[str, Any]:
        return {name: value for base in reversed(cls.__mro__) for name, value in vars(base).get(table, {}).items()}


class Settings(SimpleNamespace):
    """The values of one run, as attributes. `vars(settings)` gives them all."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the run has no setting {name!r}; a method or backbone declares its own in `options`")

    def replace(self, **changes: Any) -> "Settings":
        return Settings(**vars(self) | changes)

    @property
    def is_ensemble(self) -> bool:
        return self.method == ENSEMBLE_METHOD

    @property
    def member_method(self) -> str:
        return self.member if self.is_ensemble else self.method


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
    "holdout": Setting(0.1, "share of training clusters that become val when the data has none", 0.001, 0.5),
    "min_answer_count": Setting(9, "training questions that an answer needs to become a class", 1, small=1),
    "min_word_groups": Setting(
        3, "groups that must use a word, word pair or question type for the model to keep it", 1
    ),
    "init_from": Setting("", "a finished run from whose weights this one starts"),
    "epochs": Setting(30, "passes over the training questions", 1, 100_000),
    "keep": Setting("last", "which epoch becomes the model", choices=("best", "last"), small="best"),
    "batch_size": Setting(512, "questions per optimiser step, over all processes", 1, 65_536, small=64),
    "accumulate": Setting(1, "parts in which a batch is computed, to save memory", 1, 65_536),
    "batches": Setting(
        "shuffled", "the order of questions; grouped keeps an image's together", choices=("shuffled", "grouped")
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
    "warmup": Setting(0.0, "share of the steps over which the learning rate rises", high=1),
    "warmup_from": Setting(0.0, "share of the learning rate at which warm-up starts", high=1),
    "schedule": Setting(
        "constant", "the learning rate after warm-up", choices=("constant", "linear", "cosine", "steps")
    ),
    "decay_at": Setting((), "shares of training at which --schedule steps lowers the rate", high=1),
    "decay_by": Setting(0.1, "what --schedule steps multiplies the rate by each time", high=1),
    "clip": Setting(0.25, "largest gradient norm of each member; 0 turns clipping off"),
    "hashed_dropout": Setting(True, "on a CPU, dropout takes its masks from a hash, and not from torch", retired=True),
    "precision": Setting(
        "auto",
        "the number format of training; auto is bf16 where native, fp16 on older GPUs, else fp32",
        choices=("auto", "fp32", "bf16", "fp16"),
    ),
}

# Only GLEN takes these. Every other run holds them at these defaults, which describe an ensemble of one.
ENSEMBLE = {
    "member": Setting("baseline", "the method of each member, built in or module:Class"),
    "members": Setting(1, "number of members", 1, 64),
    "weighting": Setting(
        "none", "how a member weighs its losses; none is a plain ensemble", choices=("none", "chi2", "kl")
    ),
    "radii": Setting((), "the χ² radius of each member"),
    "kl_temperatures": Setting((), "β of each member under --weighting kl", 1e-6),
    "kl_gradient": Setting(True, "let the gradient flow through the weights of --weighting kl", retired=True),
    "factorise": Setting(False, "replace the last layers by low-rank ones"),
    "rank": Setting(0, "a fixed rank; 0 halves the last layers if that is better on val"),
    "rank_ratio": Setting(0.0, "fixes the rank by the share of the last layer's weights to keep", high=1),
    "average": Setting("probabilities", "what is averaged over the members", choices=("probabilities", "logits")),
}
_STRENGTHS = {"radii": "chi2", "kl_temperatures": "kl"}  # and the weighting to which each belongs


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def checked_values(values: Mapping[str, Any], declared: Mapping[str, Setting]) -> dict[str, Any]:
    """`values` in their settings' own types."""
    for name in values:
        if name not in declared:
            close = difflib.get_close_matches(name, declared, n=1)
            raise InputError(f"there is no setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return {name: declared[name].checked(name, value) for name, value in values.items()}


def layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """`upper` over `lower`, less what it leaves without a use. So one config file serves a method and its baselines."""
    unused: set[str] = set()
    if upper.get("method", ENSEMBLE_METHOD).lower() != ENSEMBLE_METHOD:
        unused |= ENSEMBLE.keys()
    for name, weighting in _STRENGTHS.items():
        count = len(lower.get(name, ()))
        if upper.get("weighting", weighting) != weighting or upper.get("members", count) != count:
            unused.add(name)
        if upper.get(name):
            unused |= {"members", "weighting", *_STRENGTHS}
    if upper.get("factorise") is False or upper.keys() & {"rank", "rank_ratio"}:
        unused |= {"rank", "rank_ratio", "factorise"}
    if upper.get("schedule", "steps") != "steps":
        unused.add("decay_at")
    if "alpha" in upper:
        unused.add("raise_alpha")
    return {name: value for name, value in lower.items() if name not in unused} | dict(upper)


def check_together(settings: Settings) -> None:
    for name, weighting in _STRENGTHS.items():
        count = len(getattr(settings, name))
        if settings.weighting == weighting and count != settings.members:
            raise InputError(f"{flag(name)} needs one value for each of the {settings.members} members, got {count}")
        if settings.weighting != weighting and count:
            raise InputError(f"{flag(name)} applies only to --weighting {weighting}")
    if settings.rank and settings.rank_ratio:
        raise InputError("--rank cannot go with --rank-ratio")
    if (settings.rank or settings.rank_ratio) and not settings.factorise:
        raise InputError(f"{flag('rank' if settings.rank else 'rank_ratio')} cannot go with --no-factorise")
    if bool(settings.decay_at) != (settings.schedule == "steps"):
        raise InputError("--schedule steps and --decay-at go together")
    if settings.optimiser == "adamax" and settings.adam_beta2 != ADAM_BETA2:
        raise InputError("--adam-beta2 does not apply to --optimiser adamax")
    if settings.accumulate > settings.batch_size:
        raise InputError(f"--accumulate {settings.accumulate} is more than --batch-size {settings.batch_size}")
