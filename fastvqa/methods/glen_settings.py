"""GLEN's settings, their defaults, and the rules for combining them.

GLEN is an ensemble. Each member gives more weight to the questions on which its loss is high, by a strength of its
own: a radius under `--weighting chi2`, or a temperature under `--weighting kl`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastvqa.settings import ENSEMBLE_METHOD, Configurable, DefaultContext, Setting, Settings, flag
from fastvqa.utils.errors import InputError

# Only GLEN takes these. Every other run holds them at these defaults, which describe an ensemble of one.
ENSEMBLE = {
    "member": Setting("baseline", "the method of each member, built in or module:Class"),
    "members": Setting(1, "number of members", low=1, high=64),
    "weighting": Setting(
        "none", "how a member weighs its losses; none is a plain ensemble", choices=("none", "chi2", "kl")
    ),
    "radii": Setting((), "the χ² radius of each member"),
    "kl_temperatures": Setting((), "β of each member under --weighting kl", low=1e-6),
    "kl_gradient": Setting(True, "let the gradient flow through the weights of --weighting kl", retired=True),
    "factorise": Setting(False, "replace the last layers by low-rank ones"),
    "rank": Setting(0, "a fixed rank; 0 lets val choose it, and how far to shrink the factors"),
    "rank_ratio": Setting(0.0, "fixes the rank by the fraction of the last layer's weights to keep", high=1),
    "average": Setting("probabilities", "what is averaged over the members", choices=("probabilities", "logits")),
}
# The settings that list a strength for each member, and the weighting that each belongs to.
_WEIGHTING_OF = {"radii": "chi2", "kl_temperatures": "kl"}
_DEFAULT_MEMBERS = 3


def _default_weighting(context: DefaultContext) -> str:
    """Return the weighting that the user chose, or else the one that their strengths imply, or else chi2."""
    if "weighting" in context.choices:
        return context.choices["weighting"]
    if context.choices.get("kl_temperatures"):
        return "kl"
    return "chi2"


def _default_members(context: DefaultContext) -> int:
    """Return the number of members that the user chose, or else one for each strength that they listed."""
    choices = context.choices
    if choices.get("members"):
        return choices["members"]
    for name in _WEIGHTING_OF:
        if choices.get(name):
            return len(choices[name])
    return _DEFAULT_MEMBERS


def _default_strengths(weighting: str, for_three: Sequence[float], context: DefaultContext) -> tuple[float, ...] | None:
    """Return a strength for each member, or None if the run has another weighting.

    Three members get `for_three`. Any other number is spread geometrically over that range, and one gets the middle.
    """
    if _default_weighting(context) != weighting:
        return None
    members = _default_members(context)
    positions = np.linspace(0, 2, members) if members > 1 else np.ones(1)
    strengths = np.exp(np.interp(positions, (0, 1, 2), np.log(for_three)))
    return tuple(float(f"{strength:.3g}") for strength in strengths)


class GLEN(Configurable):
    """The settings of `--method glen`. `VQAModel` builds the ensemble that they describe."""

    options = dict(ENSEMBLE)
    defaults = {
        "members": _default_members,
        "weighting": _default_weighting,
        "radii": partial(_default_strengths, "chi2", (0.001, 0.01, 0.1)),
        "kl_temperatures": partial(_default_strengths, "kl", (8, 100, 1000)),
        "factorise": True,
    }

    @classmethod
    def superseded_settings(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
        """Return the names of the ensemble's settings in `base` that no longer apply, given `overrides`."""
        if "method" in overrides and overrides["method"].lower() != ENSEMBLE_METHOD:
            return set(ENSEMBLE)

        superseded = set()
        for name, weighting in _WEIGHTING_OF.items():
            # A list of strengths suits only its own weighting, and as many members as it has entries.
            changes_weighting = "weighting" in overrides and overrides["weighting"] != weighting
            changes_members = "members" in overrides and overrides["members"] != len(base.get(name, ()))
            if changes_weighting or changes_members:
                superseded.add(name)
            # A new list implies both the weighting and the number of members.
            if overrides.get(name):
                superseded |= {"members", "weighting", *_WEIGHTING_OF}

        # There is only one way at a time to choose the rank.
        chooses_rank = "rank" in overrides or "rank_ratio" in overrides
        if chooses_rank or overrides.get("factorise") is False:
            superseded |= {"rank", "rank_ratio", "factorise"}
        return superseded

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        """Raise `InputError` if the strengths do not suit the members, or the rank is chosen in two ways."""
        for name, weighting in _WEIGHTING_OF.items():
            count = len(getattr(settings, name))
            if settings.weighting == weighting and count != settings.members:
                raise InputError(
                    f"{flag(name)} needs one value for each of the {settings.members} members, got {count}"
                )
            if settings.weighting != weighting and count:
                raise InputError(f"{flag(name)} applies only to --weighting {weighting}")
        if settings.rank and settings.rank_ratio:
            raise InputError("--rank cannot go with --rank-ratio")
        for name in ("rank", "rank_ratio"):
            if getattr(settings, name) and not settings.factorise:
                raise InputError(f"{flag(name)} cannot go with --no-factorise")
