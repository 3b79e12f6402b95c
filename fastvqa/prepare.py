"""Turns questions, answers and images into a data folder for training and evaluation."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fastvqa import api
from fastvqa.data.question import Question
from fastvqa.flags import add_reading_flags
from fastvqa.ingest.summary import SplitSummary, Summary
from fastvqa.report.figures import percent
from fastvqa.utils.console import Table, run_command, show
from fastvqa.utils.errors import InputError
from fastvqa.vision.distributed_encoding import run_with_workers
from fastvqa.vision.encoder_choice import DEFAULT_ENCODER, DEFAULT_GRID, PRECISIONS

_MAX_ID_LENGTH = 24
_MAX_TEXT_LENGTH = 60


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    flags = argparse.ArgumentParser("python -m fastvqa.prepare", description=__doc__, allow_abbrev=False)
    flags.add_argument("source", nargs="?", type=Path, help="a folder with the files of each split, or one file")
    flags.add_argument("--out", type=Path, required=True, metavar="DATA", help="the folder to make")
    flags.add_argument(
        "--split",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME FILE", "FILE"),
        help="a split's one file, its questions and its annotations, or its shards",
    )
    flags.add_argument("--val-from", metavar="SPLIT", help="move the questions of half this split's groups to val")
    _add_image_flags(flags)
    add_reading_flags(flags, with_predictions=False)
    return flags


def _add_image_flags(flags: argparse.ArgumentParser) -> None:
    images = flags.add_argument_group("images", "Images that are stored inside the files need none of these flags.")
    images.add_argument("--images", type=Path, metavar="DIR", help="a folder of images, searched with its subfolders")
    images.add_argument(
        "--features",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="prepared data, beside which only the --images that it lacks are encoded; or TSV files, HDF5 files with "
        "their indices, LMDB, or folders of .npy, .npz or .pth files",
    )
    images.add_argument("--no-images", action="store_true", help="for a model that sees the question alone")
    images.add_argument(
        "--encoder",
        metavar="NAME",
        help=f"a transformers vision model, or a run or prepared data to encode as; by default {DEFAULT_ENCODER}",
    )
    images.add_argument(
        "--grid",
        type=int,
        metavar="N",
        help=f"keep N × N regions of an image, or with 0 the encoder's own patches; by default {DEFAULT_GRID}",
    )
    images.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="auto",
        help="of the encoder's products; by default, the fastest whose features stay close to those of fp32",
    )
    images.add_argument("--features-name", metavar="NAME", help="what made the features; a model accepts no others")
    images.add_argument(
        "--no-near-copies",
        dest="near_copies",
        action="store_false",
        help="treat images that are nearly the same as unrelated, as when they show one class",
    )
    images.add_argument("--device", help="where the encoder runs; by default, a GPU if there is one")


def print_summary(summary: Summary) -> None:
    """Print how the files were read, a few of their questions, the size of each split, and the remarks on the data."""
    sample_rows = [_sample_row(split, question) for split, question in summary.samples]
    samples = Table(["split", "id", "image", "question", "answers"], sample_rows, labels=5)
    size_rows = [
        [name, f"{split.questions:,}", f"{split.images:,}", _answerable_cell(split)]
        for name, split in summary.splits.items()
    ]
    sizes = Table(["split", "questions", "images", "answerable %"], size_rows)
    show("\n".join([*summary.read, "", str(samples), "", str(sizes), *summary.notes]))


def _sample_row(split: str, question: Question) -> list[str]:
    references = []
    for answer, count in Counter(question.answers).items():
        references.append(f"{answer!r} ×{count}" if count > 1 else repr(answer))
    return [
        split,
        _truncate(str(question.id), _MAX_ID_LENGTH),
        question.image,
        _truncate(question.text, _MAX_TEXT_LENGTH),
        _truncate(", ".join(references), _MAX_TEXT_LENGTH),
    ]


def _answerable_cell(split: SplitSummary) -> str:
    if not split.answered:
        return "no answers"
    if split.answerable is None:
        return ""
    return percent(split.answerable)


def _truncate(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    return text[: max_length - 1] + "…"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or else with those of the command line."""
    options = parser().parse_args(arguments)
    files_by_split = {name: files for name, *files in options.split}
    if len(files_by_split) < len(options.split):
        raise InputError("--split may be given once for each name; list all its files after the name")
    options.split = files_by_split
    summary = run_with_workers(lambda: api.prepare(**vars(options)), options.device)
    print_summary(summary)


if __name__ == "__main__":
    run_command(main)
