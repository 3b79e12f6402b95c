"""A finished run answering in another way, without training: under another α, or with some of its members."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from fastvqa.confidence.split import fingerprint
from fastvqa.data.opening import open_data
from fastvqa.inference import evaluation
from fastvqa.inference.trained import TrainedModel
from fastvqa.methods.rmlvqa import RMLVQA
from fastvqa.settings import Settings
from fastvqa.training.recalibration import refit
from fastvqa.utils.errors import InputError

Subset = str | Sequence[int]  # members numbered from 1, as in "1,3" or (1, 3); "all" stands for every subset
Variant = dict[str, Any]  # may hold an `alpha` and a `subset`

_MOST_FOR_ALL = 6  # members


def variants(settings: Settings, alphas: Sequence[float], subsets: Sequence[Subset]) -> list[Variant]:
    """Every α with every subset. With neither, there is one variant, which changes nothing."""
    if alphas and not getattr(settings, "bias_head", False):
        raise InputError("--alpha applies only to a run of rmlvqa that has its bias head")
    if subsets and not settings.is_ensemble:
        raise InputError(f"--subset applies only to an ensemble, and this run is {settings.method}")
    checked = [RMLVQA.all_options()["alpha"].checked("alpha", alpha) for alpha in alphas]
    members = [numbers for subset in subsets for numbers in _members(subset, settings.members)]
    return [
        by_alpha | by_subset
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


def vary(trained: TrainedModel, variant: Variant) -> TrainedModel:
    """`trained` gives up its model to the result, whose confidence and thresholds are fitted afresh on the same val."""
    if not variant:
        return trained
    record, model = trained.record, trained.model
    settings = record.settings.replace(**variant)
    if "alpha" in variant:
        settings = settings.replace(raise_alpha=False)
    if "subset" in variant:
        model.members = [model.members[number - 1] for number in variant["subset"]]
        settings = settings.replace(members=len(model.members))
    for member in model.members:
        member.method.settings = settings
    trained.record = replace(record, settings=settings, given=record.given | variant)

    data = open_data(None, trained.data_path)
    split = trained.fitted.recalibration["split"] if trained.fitted.recalibration else "val"
    val = evaluation.scored_splits(record, data, [split])[split]
    if fingerprint(val) != trained.fitted.val:
        raise InputError(f"the {split} split of {data.name} is no longer the one on which this run was calibrated")
    return refit(trained, data, val, settings.calibration)


def describe_variant(variant: Variant) -> str:
    """As flags, each after a space."""
    alpha = f" --alpha {variant['alpha']:g}" if "alpha" in variant else ""
    return alpha + (f" --subset {','.join(map(str, variant['subset']))}" if "subset" in variant else "")
