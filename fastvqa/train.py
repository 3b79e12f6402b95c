"""Trains a model, calibrates it on val and scores it on every other split."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastvqa.engine.plugins import ROLES, flag_settings, read_config
from fastvqa.flags import DEVICE_HELP
from fastvqa.methods.glen_settings import ENSEMBLE
from fastvqa.settings import GENERAL, Setting, flag
from fastvqa.utils.console import each_warning_once, log, run_command, show
from fastvqa.utils.errors import InputError


def parser(settings: Mapping[str, Setting]) -> argparse.ArgumentParser:
    """Return the parser of the command's flags, with one flag for each of `settings`."""
    flags = argparse.ArgumentParser("python -m fastvqa.train", description=__doc__, allow_abbrev=False)
    flags.add_argument("--data", type=Path, help="a folder from fastvqa.prepare; by default, a synthetic task")
    flags.add_argument("--out", type=Path, metavar="RUN", help="the run's folder; by default, a new one in runs/")
    flags.add_argument("--config", type=Path, metavar="FILE.toml", help="settings, which flags override")
    flags.add_argument("--seeds", type=int, nargs="+", metavar="N", help="one run for each, in RUN/seed-N")
    flags.add_argument("--resume", action="store_true", help="go on from the run's checkpoint, if it has one")
    flags.add_argument("--device", help=DEVICE_HELP)
    flags.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="use torch.compile, which is off by default; --no-compile also turns the CUDA graph off",
    )
    flags.add_argument("--save-every", type=float, default=300, metavar="SECONDS", help="checkpoints within an epoch")
    _add_setting_flags(flags, settings)
    return flags


def _add_setting_flags(flags: argparse.ArgumentParser, settings: Mapping[str, Setting]) -> None:
    general = flags.add_argument_group("settings", "Defaults depend on the preset, the method and the backbone.")
    ensemble = flags.add_argument_group("settings of an ensemble")
    particular = flags.add_argument_group("settings of some methods and backbones", "The others refuse them.")
    for name, setting in settings.items():
        if name in GENERAL:
            group = general
        elif name in ENSEMBLE:
            group = ensemble
        else:
            group = particular
        help_text = setting.help.replace("%", "%%")  # argparse formats it with %
        try:
            # A flag that is not given stays out of the result, so that the config file or a default can decide.
            group.add_argument(flag(name), help=help_text, default=argparse.SUPPRESS, **_value_options(setting))
        except argparse.ArgumentError as error:
            raise InputError(
                f"a setting cannot be named {name!r}, since {flag(name)} is a flag of the command"
            ) from error


def _value_options(setting: Setting) -> dict[str, Any]:
    """Return the options that tell argparse how to read a setting's value, which has the type of its default."""
    value_type = type(setting.default)
    if value_type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if setting.choices:
        return {"metavar": "{" + ",".join(setting.choices) + "}"}
    if value_type is tuple:
        return {"type": float, "nargs": "+", "metavar": "X"}
    return {"type": value_type, "metavar": {int: "N", str: "NAME"}.get(value_type, "X")}


def _named_classes(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Return the config file's settings, overridden by the method, member and backbone that the flags name.

    They are read before the other flags, since a user's own class brings flags of its own.
    """
    flags = argparse.ArgumentParser("python -m fastvqa.train", add_help=False, allow_abbrev=False)
    for name in ("config", *ROLES):
        flags.add_argument(flag(name), default=argparse.SUPPRESS)
    known, _ = flags.parse_known_args(arguments)
    names = vars(known)
    if "config" not in names:
        return names
    return read_config(Path(names["config"])) | names


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or else with those of the command line."""
    settings = flag_settings(_named_classes(arguments))
    options = vars(parser(settings).parse_args(arguments))
    # Imported only now, so that --help and a mistyped flag do not wait for them.
    from fastvqa import api
    from fastvqa.report import terminal
    from fastvqa.runs.folder import RunFolder

    with each_warning_once() as warned:
        results = api.train(**options)
    log("")
    if options["seeds"]:
        show(terminal.runs_text(results.runs, results.rows, warned))
    else:
        show(terminal.run_text(results.folders[0], results.metrics, warned))
    reports = [str(RunFolder(folder).report) for folder in results.folders]
    log(f"\nreport, with charts and the worst mistakes: {', '.join(reports)}")
    tables = [RunFolder(folder).out_of_fold for folder in results.folders]
    if tables[0].exists():
        log(f"labels to check: {', '.join(map(str, tables))}")


if __name__ == "__main__":
    run_command(main, "Raise --accumulate, which keeps the batch whole, or lower --batch-size or --width.")
