"""The flags that the commands on a finished run share."""

import argparse

from fastvqa.plugins import ROLES

DEVICE_HELP = "cpu, cuda or cuda:N; by default, a GPU if there is one"


def run_parser(command: str, description: str | None, several_runs: bool = False) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(f"python -m fastvqa.{command}", description=description, allow_abbrev=False)
    flags.add_argument("--device", help=DEVICE_HELP)
    for role in ROLES:
        flags.add_argument(
            f"--{role}",
            action="append" if several_runs else "store",
            metavar="MODULE:CLASS",
            help=f"allow a run's own {role} class to be imported",
        )
    return flags
