"""Every setting of a run. Each is a flag of `fastvqa.train` and a key of its TOML file."""

import difflib
import math
import re
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa.utils.errors import InputError

PAPER_FROM = 100_000  # training questions


def _setting(default: Any, text: str, low: float = 0, high: float = math.inf, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": text, "low": low, "high": high, "choices": choices})


def _choice(text: str, *choices: str) -> Any:
    return _setting(choices[0], text, choices=choices)


@dataclass(frozen=True)
class Settings:
    """The defaults are the `paper` preset with UpDn. `resolve` applies the others."""

    method: str = _setting("rmlvqa", "baseline, focal, adavqa, rmlvqa or glen")
    backbone: str = _setting("updn", "updn, pythia, mcan, a transformers model's name or folder, or module:Class")
    preset: str = _choice(f"sizes and schedule; paper from {PAPER_FROM:,} training questions", "paper", "small")
    seed: int = _setting(0, "seed of the weights, the order and the noise", high=2**31 - 1)
    calibration: str = _choice("how confidence is fitted on val", "temperature", "none", "vector", "selector")
    holdout: float = _setting(0.1, "share of training images that become val when the data has none", 0.001, 0.5)

    epochs: int = _setting(30, "passes over the training questions", 1, 100_000)
    batch_size: int = _setting(512, "questions per optimiser step, over all processes", 1, 65_536)
    accumulate: int = _setting(1, "parts in which a batch is computed, to save memory", 1, 65_536)
    batches: str = _choice("grouped keeps an image's questions together, which is faster", "shuffled", "grouped")
    optimiser: str = _choice("the apex ones need NVIDIA's apex", "adamax", "adamw", "apex-adam", "apex-lamb")
    lr: float = _setting(2e-3, "learning rate")
    pretrained_lr: float = _setting(2e-5, "learning rate of pretrained weights")
    weight_decay: float = _setting(0.01, "decay of weight matrices; Adamax has none")
    warmup: float = _setting(0.0, "share of the steps over which the learning rate rises", high=1)
    schedule: str = _choice("the learning rate after warm-up", "constant", "linear")
    clip: float = _setting(0.25, "largest gradient norm of each member; 0 turns clipping off")
    precision: str = _choice("auto: bf16 where native, fp16 on older GPUs, else fp32", "auto", "fp32", "bf16", "fp16")

    width: int = _setting(1024, "width of the hidden layers", 8, 16_384)
    word_width: int = _setting(300, "width of the word vectors", 1, 4096)
    word_vectors: str = _setting("", "a GloVe text file from which the word vectors start")
    max_words: int = _setting(14, "words, or a transformer's tokens, kept of a question", 1, 512)
    min_answer_count: int = _setting(9, "training questions an answer needs to enter the vocabulary", 1)
    attention_dropout: float = _setting(0.2, "dropout in the attention over regions", high=0.99)
    classifier_dropout: float = _setting(0.5, "dropout in the classifier", high=0.99)
    layers: int = _setting(6, "depth of MCAN", 1, 48)
    freeze: bool = _setting(False, "leave the pretrained weights as they are")
    lora: int = _setting(0, "rank of LoRA adapters on the frozen pretrained model; 0 for none", high=1024)

    gamma: float = _setting(2.0, "focal: the exponent", high=100)
    scale: float = _setting(16.0, "rmlvqa, adavqa: the scale of the cosines", 1e-3, 1000)
    noise_std: float = _setting(0.1, "rmlvqa: standard deviation of the margin noise", high=10)
    bias_head: bool = _setting(True, "rmlvqa: train the bias head and answer with it")
    beta: float = _setting(0.9, "rmlvqa: weight of the frequency margin; 1 turns the instance margin off", high=1)
    beta_from: float = _setting(0.5, "rmlvqa: share of training before the instance margin starts", high=1)
    margin_gradient: bool = _setting(True, "rmlvqa: let the instance margin's gradient reach the bias head")
    tau: float = _setting(0.2, "rmlvqa: temperature of the bias head", 1e-3, 1000)
    supcon: str = _choice("rmlvqa: as its authors' code, as its equation 11, or off", "code", "printed", "none")
    alpha: float = _setting(0.5, "rmlvqa: weight of the cosine head in the answer", high=1)
    inference: str = _choice("rmlvqa: mix the heads as its authors' code or as its equation 10", "code", "printed")

    member: str = _setting("baseline", "glen: the method of each member")
    members: int = _setting(1, "glen: number of members", 1, 64)
    weighting: str = _choice("glen: how a member weighs its losses; none is a plain ensemble", "none", "chi2", "kl")
    radii: tuple[float, ...] = _setting((), "glen: the χ² radius of each member")
    kl_temperatures: tuple[float, ...] = _setting((), "glen: β of each member under --weighting kl", 1e-6)
    factorise: bool = _setting(False, "glen: replace the last layers by low-rank ones")
    rank: int = _setting(0, "glen: a fixed rank; 0 chooses it on val")

    @property
    def member_method(self) -> str:
        return self.member if self.method == "glen" else self.method


FIELDS = {entry.name: entry for entry in fields(Settings)}
BUILT_IN_BACKBONES = ("updn", "pythia", "mcan")
_ENSEMBLE = ("member", "members", "weighting", "radii", "kl_temperatures", "factorise", "rank")
_SMALL = {"width": 128, "word_width": 64, "batch_size": 64, "min_answer_count": 1, "max_words": 20, "layers": 2}
_TRANSFORMER = {"optimiser": "adamw", "lr": 1e-4, "warmup": 0.1, "schedule": "linear", "clip": 1.0, "epochs": 10}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_import_path(backbone: str) -> bool:
    return re.fullmatch(r"[\w.]+:[\w.]+", backbone) is not None


def checked(name: str, value: Any) -> Any:
    """`value` in the setting's own type."""
    if name not in FIELDS:
        close = difflib.get_close_matches(name, FIELDS, n=1)
        raise InputError(f"there is no setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    kind, rules = type(FIELDS[name].default), FIELDS[name].metadata
    if kind is tuple:
        if not isinstance(value, list | tuple):
            raise InputError(f"{flag(name)} must be a list of numbers, got {value!r}")
        return tuple(_number(name, item, float) for item in value)
    if kind in (int, float):
        return _number(name, value, kind)
    if not isinstance(value, kind):
        raise InputError(f"{flag(name)} must be {'true or false' if kind is bool else 'text'}, got {value!r}")
    if rules["choices"] and value not in rules["choices"]:
        raise InputError(f"{flag(name)} must be one of {', '.join(rules['choices'])}, got {value!r}")
    return value


def _number(name: str, value: Any, kind: type) -> Any:
    low, high = FIELDS[name].metadata["low"], FIELDS[name].metadata["high"]
    if type(value) not in (int, kind) or not low <= value <= min(high, 1e38):
        bounds = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise InputError(f"{flag(name)} must be a {'whole ' if kind is int else ''}number {bounds}, got {value!r}")
    return kind(value)


def read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return {name.replace("-", "_"): checked(name.replace("-", "_"), value) for name, value in table.items()}
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def resolve(given: dict[str, Any], training_questions: int) -> Settings:
    """The user's choices, over the defaults of their preset, backbone and method."""
    given = {name: checked(name, value) for name, value in given.items()}
    values: dict[str, Any] = {"preset": given.get("preset", "paper" if training_questions >= PAPER_FROM else "small")}
    small = values["preset"] == "small"
    if small:
        values |= _SMALL
    backbone = given.get("backbone", Settings.backbone)
    if backbone not in ("updn", "pythia") and not is_import_path(backbone):
        values |= _TRANSFORMER | {"max_words": 32} | ({"lr": 1e-3} if small else {"width": 512, "batch_size": 64})
    if given.get("method") == "glen":
        values |= _ensemble_defaults(given)
    elif stray := [flag(name) for name in _ENSEMBLE if name in given and given[name] != FIELDS[name].default]:
        raise InputError(f"{', '.join(stray)} applies only to --method glen")
    if Settings(**values | given).member_method == "adavqa":
        values["scale"] = 32.0
    settings = Settings(**values | given)
    _check_together(settings)
    return settings


def _ensemble_defaults(given: dict[str, Any]) -> dict[str, Any]:
    weighting = given.get("weighting", "kl" if given.get("kl_temperatures") else "chi2")
    members = given.get("members") or len(given.get("radii") or given.get("kl_temperatures") or range(3))
    values = {"members": members, "weighting": weighting, "factorise": True}

    def spread(low: float, middle: float, high: float) -> tuple[float, ...]:
        where = np.linspace(0, 2, members) if members > 1 else np.ones(1)
        return tuple(
            float(f"{value:.3g}") for value in np.exp(np.interp(where, (0, 1, 2), np.log([low, middle, high])))
        )

    if weighting == "chi2":
        values["radii"] = spread(0.001, 0.01, 0.1)
    elif weighting == "kl":
        values["kl_temperatures"] = spread(8, 100, 1000)
    return values


def _check_together(s: Settings) -> None:
    for name, weighting in (("radii", "chi2"), ("kl_temperatures", "kl")):
        count = len(getattr(s, name))
        if s.weighting == weighting and count != s.members:
            raise InputError(f"{flag(name)} needs one value for each of the {s.members} members, got {count}")
        if s.weighting != weighting and count:
            raise InputError(f"{flag(name)} applies only to --weighting {weighting}")
    if s.rank and not s.factorise:
        raise InputError("--rank cannot go with --no-factorise")
    if s.accumulate > s.batch_size:
        raise InputError(f"--accumulate {s.accumulate} is more than --batch-size {s.batch_size}")
    if (s.freeze or s.lora) and s.backbone in BUILT_IN_BACKBONES:
        raise InputError(f"--freeze and --lora need a pretrained --backbone, and {s.backbone} is trained from scratch")
