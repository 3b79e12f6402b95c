"""Trains a model, calibrates it on val and scores it on every other split."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastvqa.methods import METHODS
from fastvqa.report.tables import print_runs
from fastvqa.run_folder import RunFolder
from fastvqa.settings import FIELDS, Settings, checked, flag, read_config
from fastvqa.training import pipeline
from fastvqa.utils.console import is_first, log, run_command
from fastvqa.utils.device import choose_device
from fastvqa.utils.distributed import joined, run_on_rank0
from fastvqa.utils.errors import InputError


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("python -m fastvqa.train", description=__doc__, allow_abbrev=False)
    flags.add_argument("--data", type=Path, help="a folder from fastvqa.prepare; by default, a synthetic task")
    flags.add_argument("--out", type=Path, metavar="RUN", help="the run's folder; by default, a new one in runs/")
    flags.add_argument("--config", type=Path, metavar="FILE.toml", help="settings, which flags override")
    flags.add_argument("--resume", action="store_true", help="go on from the run's checkpoint, if it has one")
    flags.add_argument("--device", help="cpu, cuda or cuda:N; by default, a GPU if there is one")
    flags.add_argument("--compile", action=argparse.BooleanOptionalAction, help="by default, on for UpDn on a GPU")
    flags.add_argument("--save-every", type=float, default=300, metavar="SECONDS", help="checkpoints within an epoch")
    group = flags.add_argument_group("settings", "Defaults depend on the preset, the method and the backbone.")
    choices = {"method": [*METHODS, "glen"], "member": [*METHODS]}
    for name, entry in FIELDS.items():
        kind, options = type(entry.default), dict[str, Any](help=entry.metadata["help"], default=argparse.SUPPRESS)
        if kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif allowed := choices.get(name, entry.metadata["choices"]):
            options |= {"choices": allowed, "type": str.lower}
        else:
            options |= {"type": float, "nargs": "+"} if kind is tuple else {"type": kind}
            options["metavar"] = {int: "N", str: "NAME"}.get(kind, "X")
        group.add_argument(flag(name), **options)
    return flags


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser().parse_args(arguments)
    given = read_config(options.config) if options.config else {}
    given |= {name: checked(name, value) for name, value in vars(options).items() if name in FIELDS}
    method = given.get("method", Settings.method)
    if method not in (*METHODS, "glen"):
        raise InputError(f"{options.config}: there is no method {method!r}; choose from {', '.join(METHODS)}, glen")
    device = choose_device(options.device)
    with joined(device), ExitStack() as stack:

        def claim() -> RunFolder:
            folder = RunFolder(options.out) if options.out else RunFolder.default(method, options.resume)
            stack.enter_context(folder.claimed(options.resume))
            return folder

        folder = run_on_rank0(claim)
        figures = pipeline.run(given, options.data, folder, device, options.compile, options.save_every)
    if is_first():
        print_runs({str(folder.path): figures})
        log(f"\nreport: {folder.report}")


if __name__ == "__main__":
    run_command(main, "Raise --accumulate, which keeps the batch whole, or lower --batch-size or --width.")
