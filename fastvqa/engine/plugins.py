"""From the method and the backbone that a run names to its settings: which it has, and their values."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fastvqa.methods import METHODS, method_class
from fastvqa.methods.glen import GLEN
from fastvqa.models import Backbone, backbone_class, built_in_backbones
from fastvqa.settings import (
    ENSEMBLE,
    ENSEMBLE_METHOD,
    GENERAL,
    MIN_PAPER_QUESTIONS,
    Configurable,
    DefaultContext,
    Setting,
    Settings,
    check_together,
    checked_values,
    flag,
    is_import_path,
    layered,
)
from fastvqa.utils.errors import InputError

ROLES = ("backbone", "method", "member")  # the settings that name a class
_SHARED = GENERAL | ENSEMBLE


def built_in_classes() -> dict[str, type[Configurable]]:
    """By the flag that chooses each."""
    methods = {f"--method {name}": method for name, method in (METHODS | {ENSEMBLE_METHOD: GLEN}).items()}
    backbones = {f"--backbone {name}": backbone for name, backbone in built_in_backbones().items()}
    return {**backbones, **methods}


def class_names(values: Mapping[str, Any]) -> Settings:
    """Just the backbone, the method and the member."""
    names = checked_values({role: values.get(role, _SHARED[role].default) for role in ROLES}, _SHARED)
    for role in ("method", "member"):
        if not is_import_path(names[role]):
            names[role] = names[role].lower()
    return Settings(**names)


def _classes(values: Mapping[str, Any], saved: Path | None) -> list[Any]:
    """The backbone, the method of each member and, for an ensemble, GLEN. `saved` may hold the run's backbone."""
    names = class_names(values)
    backbone = backbone_class(names.backbone, saved, values.get("vision_tower", True))
    return [backbone, method_class(names.member_method), *([GLEN] if names.is_ensemble else [])]


def known_settings(values: Mapping[str, Any]) -> dict[str, Setting]:
    """Those of every built-in class, and of the user's own classes among `values`, which are imported."""
    names = class_names(values)
    classes = [*built_in_classes().values(), method_class(names.member_method)]
    if is_import_path(names.backbone):
        classes.append(backbone_class(names.backbone))
    return GENERAL | {name: setting for plugin in classes for name, setting in plugin.all_options().items()}


def flag_settings(values: Mapping[str, Any]) -> dict[str, Setting]:
    """Those of `known_settings` that a user may choose."""
    return {name: setting for name, setting in known_settings(values).items() if not setting.retired}


def used_settings(values: Mapping[str, Any], saved: Path | None = None) -> dict[str, Setting]:
    """Those that a run with this method and backbone takes."""
    used, classes = dict(GENERAL), _classes(values, saved)
    for plugin in classes:
        for name, setting in plugin.all_options().items():
            if (_SHARED | used).get(name, setting) != setting:
                raise InputError(
                    f"{plugin.__name__} declares {flag(name)}, which the run already has; "
                    "choose another name, or set its value in `defaults`"
                )
            used[name] = setting
    if classes[0].pretrained_parameters is Backbone.pretrained_parameters:
        del used["pretrained_lr"]
    return used


def read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return {name.replace("-", "_"): value for name, value in table.items()}


def checked_choices(flags: Mapping[str, Any], config: Path | None = None) -> dict[str, Any]:
    """The user's flags over their config file, each in its setting's type."""
    from_file = read_config(config) if config else {}
    merged = from_file | dict(flags)
    names, known = class_names(merged), flag_settings(merged)
    try:
        from_file = checked_values(from_file, known)
    except InputError as error:
        raise InputError(f"{config}: {error}") from error
    return layered(from_file, checked_values(flags, known)) | {
        role: getattr(names, role) for role in ROLES if role in merged
    }


def resolve(
    choices: Mapping[str, Any], training_questions: int, source: Settings | None = None, saved: Path | None = None
) -> Settings:
    """Every setting of a new run. Each of these overrides those before it: the preset, the backbone, the method, the
    `source` run of --init-from, and the user's `choices`.
    """
    choices = checked_choices(choices)
    given = layered(_inherited(source, choices, saved), choices) if source else choices
    used = used_settings(given, saved)
    _refuse_unused([name for name in choices if name not in used], class_names(given))
    preset = given.get("preset", "paper" if training_questions >= MIN_PAPER_QUESTIONS else "small")

    values = {name: setting.default_under(preset) for name, setting in (_SHARED | used).items()}
    for plugin in _classes(given, saved):
        defaults = plugin.defaults_in(DefaultContext(preset, training_questions, given))
        values |= {
            name: value
            for name, value in checked_values(defaults, known_settings(given) | used).items()
            if name in used
        }
    settings = Settings(**values | {"preset": preset} | checked_values(given, used))
    if settings.optimiser == "adamax" and choices.get("weight_decay"):
        raise InputError("--weight-decay does not apply to --optimiser adamax; choose --optimiser adamw")
    check_together(settings)
    return settings


def _inherited(source: Settings, choices: Mapping[str, Any], saved: Path | None) -> dict[str, Any]:
    """The source's settings for the model. Those for training are the new run's own."""
    if choices.get("backbone", source.backbone) != source.backbone:
        raise InputError(f"--init-from is a run of {source.backbone}, so --backbone cannot be {choices['backbone']}")
    merged = vars(source) | dict(choices)
    names = used_settings(merged, saved).keys() - GENERAL.keys() - {"kl_gradient"}  # which shapes no weight
    if class_names(merged).member_method != source.member_method:
        names &= used_settings(merged | {"member": "baseline", "method": ENSEMBLE_METHOD}, saved).keys()
    if not source.is_ensemble:
        names -= ENSEMBLE.keys()
    return {name: value for name, value in vars(source).items() if name in names | {"backbone", "method", "preset"}}


def _refuse_unused(unused: Collection[str], names: Settings) -> None:
    complaints = []
    for name in unused:
        users = [chooser for chooser, plugin in built_in_classes().items() if name in plugin.all_options()]
        complaints.append(f"{flag(name)} applies only to {', '.join(users) or 'a pretrained --backbone'}")
    if complaints:
        raise InputError(f"{'; '.join(complaints)}. This run is {names.member_method} on {names.backbone}")
