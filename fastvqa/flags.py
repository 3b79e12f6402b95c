"""The flags that several commands share."""

import argparse

from fastvqa.engine.plugins import ROLES
from fastvqa.ingest.choices import NOTATIONS
from fastvqa.ingest.options import OPTION_VALUES
from fastvqa.ingest.roles import COLUMN_ROLES, QUESTION_NAMES

DEVICE_HELP = "cpu, cuda or cuda:N; by default, a GPU if there is one"


def run_parser(command: str, description: str | None, several_runs: bool = False) -> argparse.ArgumentParser:
    """Return a parser for a command that opens a trained run, with `--device` and the flags of `add_class_flags`."""
    flags = argparse.ArgumentParser(f"python -m fastvqa.{command}", description=description, allow_abbrev=False)
    flags.add_argument("--device", help=DEVICE_HELP)
    add_class_flags(flags, several_runs)
    return flags


def add_class_flags(flags: argparse.ArgumentParser, several_runs: bool = False) -> None:
    """Add `--backbone`, `--method` and `--member`, which let a run import the user's own classes.

    A run folder alone never imports code. With `several_runs`, each flag may be given more than once.
    """
    for role in ROLES:
        flags.add_argument(
            f"--{role}",
            action="append" if several_runs else "store",
            metavar="MODULE:CLASS",
            help=f"allow a run's own {role} class to be imported",
        )


def add_reading_flags(parser: argparse.ArgumentParser, with_predictions: bool = True) -> None:
    """Add the flags that say how to read files of questions and, `with_predictions`, files of a model's answers."""
    roles = COLUMN_ROLES if with_predictions else QUESTION_NAMES
    flags = parser.add_argument_group("reading files")
    flags.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help=f"the column that has a role; ROLE= gives it to none, and answer and the choices take NAME,NAME,... "
        f"The roles are {', '.join(roles)}",
    )
    flags.add_argument(
        "--header",
        action="append",
        default=[],
        metavar="ROLE,ROLE,...",
        help="the columns of tables that have no header, with _ for one to leave out; once for each number of columns",
    )
    flags.add_argument("--answer-separator", metavar="TEXT", help="what stands between several answers in one cell")
    flags.add_argument(
        "--matching",
        choices=OPTION_VALUES["matching"],
        help="exact ignores only case and spacing; vqa also punctuation, articles and number words; textvqa is "
        "TextVQA's form of that; contains looks for the reference in another model's sentence. "
        "By default, vqa for annotators' records or ten answers to a question",
    )
    flags.add_argument(
        "--references", choices=OPTION_VALUES["references"], help="what several answers to a question are"
    )
    flags.add_argument("--choice-answers", choices=NOTATIONS, help="how answers name a choice, if that is ambiguous")
    flags.add_argument(
        "--encoding", metavar="NAME", help="the encoding of all text files, such as cp1252; by default, UTF-8"
    )
    flags.add_argument(
        "--skip-bad-rows", action="store_true", help="leave out rows that cannot be used, and count them"
    )
    if with_predictions:
        flags.add_argument("--choice-predictions", choices=NOTATIONS, help="how predictions name a choice")
        flags.add_argument("--partial", action="store_true", help="score only the questions that have a prediction")
