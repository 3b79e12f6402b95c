"""Works out which settings a run has, and their values, from the method and the backbone that it names.

A plugin is a class that declares settings: a backbone, a method, or GLEN, which is an ensemble of members that all have
one method. The user's `choices` are the settings that they gave, as flags, keywords or a config file.
"""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fastvqa.methods import METHODS, method_class
from fastvqa.methods.glen_settings import ENSEMBLE, GLEN
from fastvqa.models import BACKBONES, Backbone, backbone_class, built_in_backbone_options, built_in_backbones
from fastvqa.settings import (
    ENSEMBLE_METHOD,
    GENERAL,
    MIN_PAPER_QUESTIONS,
    Configurable,
    DefaultContext,
    Setting,
    Settings,
    check_general_settings,
    checked_values,
    flag,
    is_import_path,
    layered,
)
from fastvqa.utils.errors import InputError

ROLES = ("backbone", "method", "member")  # the settings that name a class
_IN_EVERY_RUN = GENERAL | ENSEMBLE  # a run that is no ensemble holds the ensemble's settings at their defaults


def resolve(
    choices: Mapping[str, Any],
    training_questions: int,
    source: Settings | None = None,
    saved: Path | None = None,
    has_hub_encoder: bool = False,
) -> Settings:
    """Return every setting of a new run.

    Each of these overrides those before it: the preset, the backbone's defaults, the method's defaults, the model's
    settings in `source`, and the user's `choices`.

    Args:
        choices: The settings that the user gave.
        training_questions: Their number chooses the preset, and some defaults.
        source: The settings of the run that `--init-from` names.
        saved: The folder in which that run saved its backbone.
        has_hub_encoder: Whether the data's images went through an encoder that was downloaded.

    Raises:
        InputError: If a choice is invalid, does not apply to this run, or conflicts with another.
    """
    choices = checked_choices(choices)
    given = choices
    if source:
        given = layered(_inherited_settings(source, choices, saved), choices, _known_classes(choices))
    used = used_settings(given, saved)
    _refuse_unused([name for name in choices if name not in used], class_names(given))
    default_preset = "paper" if training_questions >= MIN_PAPER_QUESTIONS else "small"
    preset = given.get("preset", default_preset)

    values = {name: setting.default_under(preset) for name, setting in (_IN_EVERY_RUN | used).items()}
    plugins = _used_classes(given, saved)
    context = DefaultContext(preset, training_questions, given, has_hub_encoder)
    declared = known_settings(given) | used
    for plugin in plugins:
        # A backbone may have a default for a method's setting, which a run of another method lacks.
        defaults = checked_values(plugin.defaults_in(context), declared)
        values |= {name: value for name, value in defaults.items() if name in used}
    values["preset"] = preset
    values |= checked_values(given, used)
    settings = Settings(**values)

    if settings.optimiser == "adamax" and choices.get("weight_decay"):
        raise InputError("--weight-decay does not apply to --optimiser adamax; choose --optimiser adamw")
    for plugin in plugins:
        plugin.check_settings(settings)
    check_general_settings(settings)
    return settings


def checked_choices(flags: Mapping[str, Any], config: Path | None = None) -> dict[str, Any]:
    """Return the user's choices: their flags over their config file, each checked and in its setting's type."""
    from_file = read_config(config) if config else {}
    merged = from_file | dict(flags)
    names = class_names(merged)
    declared = flag_settings(merged)
    try:
        from_file = checked_values(from_file, declared)
    except InputError as error:
        raise InputError(f"{config}: {error}") from error
    choices = layered(from_file, checked_values(flags, declared), _known_classes(merged))
    return choices | {role: getattr(names, role) for role in ROLES if role in merged}


def read_config(path: Path) -> dict[str, Any]:
    """Read the settings of a TOML file, unchecked. Its keys may have hyphens in the place of underscores."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return {name.replace("-", "_"): value for name, value in table.items()}


def class_names(values: Mapping[str, Any]) -> Settings:
    """Return just the backbone, the method and the member that `values` name, or their defaults.

    The names of built-in methods are put in lower case.
    """
    unchecked = {role: values.get(role, _IN_EVERY_RUN[role].default) for role in ROLES}
    names = checked_values(unchecked, _IN_EVERY_RUN)
    for role in ("method", "member"):
        if not is_import_path(names[role]):
            names[role] = names[role].lower()
    return Settings(**names)


def built_in_classes() -> dict[str, type[Configurable]]:
    """Return the built-in backbones and methods, under the flag that chooses each, such as "--method glen"."""
    methods = {f"--method {name}": method for name, method in (METHODS | {ENSEMBLE_METHOD: GLEN}).items()}
    backbones = {f"--backbone {name}": backbone for name, backbone in built_in_backbones().items()}
    return {**backbones, **methods}


def known_settings(values: Mapping[str, Any]) -> dict[str, Setting]:
    """Return the settings of every built-in class, and of the user's own classes that `values` name."""
    known = GENERAL | built_in_backbone_options()
    for plugin in _known_classes(values):
        known |= plugin.all_options()
    return known


def flag_settings(values: Mapping[str, Any]) -> dict[str, Setting]:
    """Return those of `known_settings` that a user may choose."""
    return {name: setting for name, setting in known_settings(values).items() if not setting.retired}


def used_settings(values: Mapping[str, Any], saved: Path | None = None) -> dict[str, Setting]:
    """Return the settings that a run takes, if it has the method and the backbone that `values` name.

    `saved` is the folder in which a run has saved its backbone, if there is one.
    """
    used = dict(GENERAL)
    plugins = _used_classes(values, saved)
    for plugin in plugins:
        for name, setting in plugin.all_options().items():
            earlier = (_IN_EVERY_RUN | used).get(name)
            if earlier is not None and earlier != setting:
                raise InputError(
                    f"{plugin.__name__} declares {flag(name)}, which the run already has; "
                    "choose another name, or set its value in `defaults`"
                )
            used[name] = setting
    backbone = plugins[0]
    has_pretrained_weights = backbone.pretrained_parameters is not Backbone.pretrained_parameters
    if not has_pretrained_weights:
        del used["pretrained_lr"]
    return used


def _known_classes(values: Mapping[str, Any]) -> list[type[Configurable]]:
    """Return every built-in method, and then the classes that `values` name, which this imports."""
    names = class_names(values)
    classes: list[type[Configurable]] = [*METHODS.values(), GLEN, method_class(names.member_method)]
    if names.backbone in BACKBONES or is_import_path(names.backbone):  # any other's class is known only from the hub
        classes.append(backbone_class(names.backbone))
    return classes


def _used_classes(values: Mapping[str, Any], saved: Path | None) -> list[Any]:
    """Return the run's backbone, then the method of its members and then, for an ensemble, GLEN."""
    names = class_names(values)
    backbone = backbone_class(names.backbone, saved, values.get("vision_tower", True))
    classes: list[Any] = [backbone, method_class(names.member_method)]
    if names.is_ensemble:
        classes.append(GLEN)
    return classes


def _inherited_settings(source: Settings, choices: Mapping[str, Any], saved: Path | None) -> dict[str, Any]:
    """Return the settings that a run takes from the `source` of its weights.

    Those are the ones that describe the model. How it is trained is the new run's own choice.
    """
    if choices.get("backbone", source.backbone) != source.backbone:
        raise InputError(f"--init-from is a run of {source.backbone}, so --backbone cannot be {choices['backbone']}")
    merged = vars(source) | dict(choices)
    inherited = used_settings(merged, saved).keys() - GENERAL.keys()
    inherited.discard("kl_gradient")  # which shapes no weight
    if class_names(merged).member_method != source.member_method:
        # Of the old method's settings, only those of a plain classifier pass to another method.
        plain_ensemble = merged | {"member": "baseline", "method": ENSEMBLE_METHOD}
        inherited &= used_settings(plain_ensemble, saved).keys()
    if not source.is_ensemble:
        inherited -= ENSEMBLE.keys()
    inherited |= {"backbone", "method", "preset"}
    return {name: value for name, value in vars(source).items() if name in inherited}


def _refuse_unused(unused: Collection[str], names: Settings) -> None:
    """Raise an `InputError` that says which classes take each of these settings, if there are any."""
    complaints = []
    for name in unused:
        takers = [chooser for chooser, plugin in built_in_classes().items() if name in plugin.all_options()]
        if not takers:  # only `pretrained_lr` is declared by no class
            takers = ["a pretrained --backbone"]
        complaints.append(f"{flag(name)} applies only to {', '.join(takers)}")
    if complaints:
        raise InputError(f"{'; '.join(complaints)}. This run is {names.member_method} on {names.backbone}")
