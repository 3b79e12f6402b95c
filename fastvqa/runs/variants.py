"""Variants of a finished run, which `evaluate` can score without training.

A variant has another α for RMLVQA (which weighs its two heads at inference), only some of an ensemble's members, no
retrieval head, or several of these.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from fastvqa.methods.rmlvqa import RMLVQA
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.runs.evaluator import Evaluator
from fastvqa.settings import Settings
from fastvqa.utils.errors import InputError

Subset = str | Sequence[int]  # members numbered from 1, as in "1,3" or (1, 3); "all" stands for every subset
# What differs from the run: any of "alpha", "subset" (a tuple of members' numbers) and "memory" (False, for no
# retrieval head). An empty one is the run as it is.
Variant = dict[str, Any]

_MAX_MEMBERS_FOR_ALL = 6


def list_variants(
    settings: Settings, alphas: Sequence[float], subsets: Sequence[Subset], memory: bool
) -> list[Variant]:
    """Return a variant for every α with every subset, each once. With neither, there is a single variant.

    Args:
        settings: The run's settings.
        alphas: Values of α. Empty keeps the run's.
        subsets: Subsets of the members. Empty keeps them all.
        memory: False leaves the retrieval head out of every variant.
    """
    if alphas and not getattr(settings, "bias_head", False):
        raise InputError("--alpha applies only to a run of rmlvqa that has its bias head")
    if subsets and not settings.is_ensemble:
        raise InputError(f"--subset applies only to an ensemble, and this run is {settings.method}")
    alphas = [RMLVQA.all_options()["alpha"].checked("alpha", alpha) for alpha in alphas]
    member_sets = [numbers for subset in subsets for numbers in _parse_subset(subset, settings.members)]

    variants: list[Variant] = [{}]
    if alphas:
        variants = [{"alpha": alpha} for alpha in dict.fromkeys(alphas)]
    if member_sets:
        variants = [variant | {"subset": numbers} for variant in variants for numbers in dict.fromkeys(member_sets)]
    if not memory:
        variants = [variant | {"memory": False} for variant in variants]
    return variants


def _parse_subset(subset: Subset, members: int) -> list[tuple[int, ...]]:
    """Return the sets of members' numbers that one `--subset` stands for: one set, or many for "all"."""
    all_numbers = range(1, members + 1)
    if subset == "all":
        if members > _MAX_MEMBERS_FOR_ALL:
            raise InputError(f"--subset all is for at most {_MAX_MEMBERS_FOR_ALL} members; name the subsets, as in 1,3")
        return [numbers for size in all_numbers for numbers in combinations(all_numbers, size)]
    if isinstance(subset, str):
        names = [name.strip() for name in subset.split(",")]
    else:
        names = [str(number) for number in subset]
    numbers = tuple(number for number in all_numbers if str(number) in names)
    if not numbers or len(numbers) != len(names):  # a name was repeated, or is no member's number
        raise InputError(f"--subset takes all, or different members from 1 to {members}, as in 1,3; got {subset!r}")
    return [numbers]


def apply_variant(evaluator: Evaluator, variant: Variant, fingerprints: TrainingFingerprints | None) -> None:
    """Turn the evaluator's model into the variant, in memory, and calibrate it again on the run's own val."""
    trained = evaluator.trained
    model = trained.model
    config = trained.config.with_choices(variant)
    if "memory" in variant:
        model.memory = None
    if "alpha" in variant:
        config.settings.raise_alpha = False  # or calibration might choose a higher α than the one asked for
    if "subset" in variant:
        model.members = [model.members[number - 1] for number in variant["subset"]]
        config.settings.members = len(model.members)
    trained.config = config
    model.settings = config.settings
    for member in model.members:
        member.method.settings = config.settings

    if evaluator.data.fingerprint != config.calibration_data.fingerprint:
        evaluator = Evaluator(trained)  # which opens the data that the run was calibrated on
    evaluator.fit(config.calibration_split, fingerprints)


def describe_variant(variant: Variant) -> str:
    """Return the flags that ask for the variant, each after a space, to be appended to the run's label."""
    flags = ""
    if "alpha" in variant:
        flags += f" --alpha {variant['alpha']:g}"
    if "subset" in variant:
        flags += f" --subset {','.join(map(str, variant['subset']))}"
    if "memory" in variant:
        flags += " --no-memory"
    return flags
