"""From the method and the backbone that a run names to its settings: which it has, and their values."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fastvqa.methods import METHODS, method_class
from fastvqa.models import Backbone, backbone_class, built_in_backbones
from fastvqa.models.pretrained import VISION_TOWER
from fastvqa.settings import (
    ENSEMBLE,
    ENSEMBLE_METHOD,
    GENERAL,
    PAPER_FROM,
    Configurable,
    Setting,
    Settings,
    check_together,
    checked,
    ensemble_defaults,
    flag,
    is_import_path,
    superseded,
)
from fastvqa.utils.errors import InputError

ROLES = ("backbone", "method", "member")  # the settings that name a class
_SHARED = GENERAL | ENSEMBLE


def built_in_classes() -> dict[str, type[Configurable]]:
    """By the flag that chooses each."""
    methods = {f"--method {name}": method for name, method in METHODS.items()}
    backbones = {f"--backbone {name}": backbone for name, backbone in built_in_backbones().items()}
    return {**backbones, **methods}


def _names(choices: Mapping[str, Any]) -> Settings:
    """Just the backbone, the method and the member."""
    names = checked({role: choices.get(role, _SHARED[role].default) for role in ROLES}, _SHARED)
    for role in ("method", "member"):
        if not is_import_path(names[role]):
            names[role] = names[role].lower()
    return Settings(**names)


def _backbone(choices: Mapping[str, Any], saved: Path | None = None) -> type[Backbone]:
    return backbone_class(_names(choices).backbone, saved, choices.get("vision_tower", True))


def _options(*classes: type[Configurable]) -> dict[str, Setting]:
    options = dict(_SHARED)
    for plugin in classes:
        for name, setting in plugin.all_options().items():
            if options.setdefault(name, setting) != setting:
                raise InputError(
                    f"{plugin.__name__} declares {flag(name)}, which the run already has; "
                    "choose another name, or set its value in `defaults`"
                )
    return options


def known_settings(choices: Mapping[str, Any]) -> dict[str, Setting]:
    """Those of every built-in class, and of the user's own classes among `choices`, which are imported."""
    names, classes = _names(choices), list(built_in_classes().values())
    if is_import_path(names.backbone):
        classes.append(backbone_class(names.backbone))
    if is_import_path(names.member_method):
        classes.append(method_class(names.member_method))
    return _SHARED | {name: setting for plugin in classes for name, setting in plugin.all_options().items()}


def used_settings(choices: Mapping[str, Any], saved: Path | None = None) -> dict[str, Setting]:
    """Those that a run with this method and backbone takes. `saved` is where its backbone may have been saved."""
    names = _names(choices)
    backbone = _backbone(choices, saved)
    unused = set() if names.is_ensemble else set(ENSEMBLE)
    if backbone.pretrained_parameters is Backbone.pretrained_parameters:
        unused.add("pretrained_lr")
    options = _options(backbone, method_class(names.member_method))
    return {name: setting for name, setting in options.items() if name not in unused}


def read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return {name.replace("-", "_"): value for name, value in table.items()}


def checked_choices(choices: Mapping[str, Any], config: Path | None = None) -> dict[str, Any]:
    """The user's choices over those of their config file, each in its setting's type."""
    from_file = read_config(config) if config else {}
    merged = from_file | dict(choices)
    names = _names(merged)
    known = known_settings(merged)
    method_class(names.member_method)  # refuses an unknown name
    try:
        from_file = checked(from_file, known)
    except InputError as error:
        raise InputError(f"{config}: {error}") from error
    flags = checked(choices, known)
    kept = {name: value for name, value in from_file.items() if name not in superseded(flags)}
    return kept | flags | {role: getattr(names, role) for role in ROLES if role in merged}


def resolve(choices: Mapping[str, Any], training_questions: int) -> Settings:
    """The user's choices, over the defaults of the method, then of the backbone, then of the preset."""
    choices = checked_choices(choices)
    names, used = _names(choices), used_settings(choices)
    _refuse_unused([name for name in choices if name not in used], names)
    preset = choices.get("preset", "paper" if training_questions >= PAPER_FROM else "small")
    values = {name: setting.default_under(preset) for name, setting in (_SHARED | used).items()}
    for plugin in (_backbone(choices), method_class(names.member_method)):
        defaults = checked(plugin.all_defaults(preset, choices), known_settings(choices) | used)
        values |= {name: value for name, value in defaults.items() if name in used}
    values |= _backbone(choices).defaults_for_size(preset, training_questions)
    if names.is_ensemble:
        values |= ensemble_defaults(choices)
    settings = Settings(**values | {"preset": preset} | checked(choices, used))
    if settings.optimiser == "adamax" and choices.get("weight_decay"):
        raise InputError("--weight-decay does not apply to --optimiser adamax; choose --optimiser adamw")
    check_together(settings)
    return settings


def _refuse_unused(unused: Collection[str], names: Settings) -> None:
    complaints = []
    for name in unused:
        users = [chooser for chooser, plugin in built_in_classes().items() if name in plugin.all_options()]
        if name in ENSEMBLE:
            users = [f"--method {ENSEMBLE_METHOD}"]
        if name == "pretrained_lr":
            users = ["a pretrained --backbone"]
        complaints.append(f"{flag(name)} applies only to {', '.join(users)}")
    if complaints:
        raise InputError(f"{'; '.join(complaints)}. This run is {names.member_method} on {names.backbone}")


def restore(stored: Mapping[str, Any], saved: Path) -> Settings:
    """The settings of a stored run. One that the run lacks gets the value from before that setting existed."""
    used = _SHARED | used_settings({"vision_tower": VISION_TOWER.earlier, **stored}, saved)
    values = checked(stored, known_settings(stored) | used)
    earlier = {name: setting.default if setting.earlier is None else setting.earlier for name, setting in used.items()}
    return Settings(**earlier | values)


def unnamed_classes(stored: Mapping[str, Any], named: Collection[str | None]) -> list[str]:
    """The flags that the user must still give before a stored run may import its classes."""
    names = _names(stored)
    roles = ("backbone", "member" if names.is_ensemble else "method")
    paths = {role: getattr(names, role) for role in roles}
    return [f"{flag(role)} {path}" for role, path in paths.items() if is_import_path(path) and path not in named]
