"""Writes a run as a folder that answers with no network and no data, and on request for ONNX Runtime."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fastvqa import api
from fastvqa.flags import add_class_flags
from fastvqa.utils.console import log, run_command


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    flags = argparse.ArgumentParser("python -m fastvqa.export", description=__doc__, allow_abbrev=False)
    flags.add_argument("run", type=Path, metavar="RUN", help="a finished run, which is left as it is")
    flags.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new folder")
    flags.add_argument("--onnx", action="store_true", help="also write model.onnx; this needs `pip install '.[onnx]'`")
    earlier = flags.add_argument_group("for a run of an earlier release, or one that started from such a run")
    earlier.add_argument("--data", type=Path, metavar="DIR", help="its training data, if that has moved")
    earlier.add_argument("--keep-rare-words", action="store_true", help="keep the words that few groups used")
    add_class_flags(flags)
    return flags


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or else with those of the command line."""
    out = api.export(**vars(parser().parse_args(arguments)))
    log(f"written: {out}. Before you share it, read in {out / 'README.md'} what it keeps of the training data.")


if __name__ == "__main__":
    run_command(main)
