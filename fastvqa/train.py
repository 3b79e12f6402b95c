"""Trains a model, calibrates it on val and scores it on every other split."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastvqa.engine.plugins import ROLES, flag_settings, read_config
from fastvqa.flags import DEVICE_HELP
from fastvqa.settings import ENSEMBLE, GENERAL, Setting, flag
from fastvqa.utils.console import log, run_command, show
from fastvqa.utils.errors import InputError


def parser(settings: Mapping[str, Setting]) -> argparse.ArgumentParser:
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
    general = flags.add_argument_group("settings", "Defaults depend on the preset, the method and the backbone.")
    ensemble = flags.add_argument_group("settings of an ensemble")
    particular = flags.add_argument_group("settings of some methods and backbones", "The others refuse them.")
    for name, setting in settings.items():
        kind = type(setting.default)
        options: dict[str, Any] = {"help": setting.help.replace("%", "%%"), "default": argparse.SUPPRESS}
        if kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif setting.choices:
            options["metavar"] = "{" + ",".join(setting.choices) + "}"
        else:
            options |= {"type": float, "nargs": "+"} if kind is tuple else {"type": kind}
            options["metavar"] = {int: "N", str: "NAME"}.get(kind, "X")
        group = general if name in GENERAL else ensemble if name in ENSEMBLE else particular
        try:
            group.add_argument(flag(name), **options)
        except argparse.ArgumentError as error:
            raise InputError(
                f"a setting cannot be named {name!r}, since {flag(name)} is a flag of the command"
            ) from error
    return flags


def _named_classes(arguments: Sequence[str] | None) -> dict[str, Any]:
    """A first look at the command line, since a user's own class brings flags of its own."""
    flags = argparse.ArgumentParser("python -m fastvqa.train", add_help=False, allow_abbrev=False)
    for name in ("config", *ROLES):
        flags.add_argument(flag(name), default=argparse.SUPPRESS)
    names = vars(flags.parse_known_args(arguments)[0])
    return (read_config(Path(names["config"])) if "config" in names else {}) | names


def main(arguments: Sequence[str] | None = None) -> None:
    settings = flag_settings(_named_classes(arguments))
    options = vars(parser(settings).parse_args(arguments))
    # After the flags, so that --help and a mistyped flag wait for none of these.
    from fastvqa import api
    from fastvqa.report import figures
    from fastvqa.runs.folder import RunFolder

    results = api.train(**options)
    show(results.table() if options["seeds"] else figures.run_text(results.folders[0], results.metrics))
    log("\nreport: " + ", ".join(str(RunFolder(folder).report) for folder in results.folders))


if __name__ == "__main__":
    run_command(main, "Raise --accumulate, which keeps the batch whole, or lower --batch-size or --width.")
