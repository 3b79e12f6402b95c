"""A finished run answering in another way, without training: under another α, with some members, or no memory."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from fastvqa.methods.rmlvqa import RMLVQA
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.runs.evaluator import Evaluator
from fastvqa.settings import Settings
from fastvqa.utils.errors import InputError

Subset = str | Sequence[int]  # members numbered from 1, as in "1,3" or (1, 3); "all" stands for every subset
Variant = dict[str, Any]  # may hold an `alpha`, a `subset` and `memory`

_MOST_FOR_ALL = 6  # members


def list_variants(
    settings: Settings, alphas: Sequence[float], subsets: Sequence[Subset], memory: bool
) -> list[Variant]:
    """Every α with every subset. With neither, there is one variant, which changes nothing."""
    if alphas and not getattr(settings, "bias_head", False):
        raise InputError("--alpha applies only to a run of rmlvqa that has its bias head")
    if subsets and not settings.is_ensemble:
        raise InputError(f"--subset applies only to an ensemble, and this run is {settings.method}")
    checked = [RMLVQA.all_options()["alpha"].checked("alpha", alpha) for alpha in alphas]
    members = [numbers for subset in subsets for numbers in _members(subset, settings.members)]
    return [
        by_alpha | by_subset | ({} if memory else {"memory": False})
        for by_alpha in [{"alpha": alpha} for alpha in dict.fromkeys(checked)] or [{}]
        for by_subset in [{"subset": numbers} for numbers in dict.fromkeys(members)] or [{}]
    ]


def _members(subset: Subset, count: int) -> list[tuple[int, ...]]:
    everyone = range(1, count + 1)
    if subset == "all":
        if count > _MOST_FOR_ALL:
            raise InputError(f"--subset all is for at most {_MOST_FOR_ALL} members; name the subsets, as in 1,3")
        return [numbers for size in everyone for numbers in combinations(everyone, size)]
    names = [name.strip() for name in subset.split(",")] if isinstance(subset, str) else [str(n) for n in subset]
    numbers = tuple(number for number in everyone if str(number) in names)
    if not numbers or len(numbers) != len(names):
        raise InputError(f"--subset takes all, or different members from 1 to {count}, as in 1,3; got {subset!r}")
    return [numbers]


def apply_variant(run: Evaluator, variant: Variant, seen: TrainingFingerprints | None) -> None:
    """Changes the run's model, and fits its confidence and thresholds afresh on the same val."""
    trained, model = run.trained, run.trained.model
    record = trained.config.with_choices(variant)
    if "memory" in variant:
        model.memory = None
    if "alpha" in variant:
        record.settings.raise_alpha = False
    if "subset" in variant:
        model.members = [model.members[number - 1] for number in variant["subset"]]
        record.settings.members = len(model.members)
    trained.config, model.settings = record, record.settings
    for member in model.members:
        member.method.settings = record.settings
    holds_val = run.data.fingerprint == record.calibration_data.fingerprint
    (run if holds_val else Evaluator(trained)).fit(record.calibration_split, seen)


def describe_variant(variant: Variant) -> str:
    """As flags, each after a space."""
    alpha = f" --alpha {variant['alpha']:g}" if "alpha" in variant else ""
    subset = f" --subset {','.join(map(str, variant['subset']))}" if "subset" in variant else ""
    return alpha + subset + " --no-memory" * ("memory" in variant)
