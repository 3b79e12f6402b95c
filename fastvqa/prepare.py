"""Turns questions, answers and images into a data folder for training and evaluation."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fastvqa import api
from fastvqa.data.question import Question
from fastvqa.flags import add_reading_flags
from fastvqa.ingest.summary import Summary
from fastvqa.report.figures import percent
from fastvqa.utils.console import Table, run_command, show
from fastvqa.utils.errors import InputError
from fastvqa.vision import encoder_choice
from fastvqa.vision.distributed_encoding import run_with_workers


def parser() -> argparse.ArgumentParser:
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
    flags.add_argument("--val-from", metavar="SPLIT", help="move the questions of half this split's clusters to val")
    pictures = flags.add_argument_group("images", "Pictures that are stored inside the files need none of these flags.")
    pictures.add_argument("--images", type=Path, metavar="DIR", help="a folder of images, searched with its subfolders")
    pictures.add_argument(
        "--features",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="prepared data, beside which only the --images that it lacks are encoded; or TSV files, HDF5 files with "
        "their indices, LMDB, or folders of .npy, .npz or .pth files",
    )
    pictures.add_argument("--no-images", action="store_true", help="for a model that sees the question alone")
    pictures.add_argument(
        "--encoder",
        metavar="NAME",
        help=f"a transformers vision model, or a run or prepared data to encode as; by default {encoder_choice.DEFAULT_ENCODER}",
    )
    pictures.add_argument(
        "--grid",
        type=int,
        metavar="N",
        help=f"keep N × N regions of a picture, or with 0 the encoder's own patches; by default {encoder_choice.DEFAULT_GRID}",
    )
    pictures.add_argument(
        "--precision",
        choices=encoder_choice.PRECISIONS,
        default="auto",
        help="of the encoder's products; by default, the fastest whose features stay close to those of fp32",
    )
    pictures.add_argument("--features-name", metavar="NAME", help="what made the features; a model accepts no others")
    pictures.add_argument(
        "--no-near-copies",
        dest="near_copies",
        action="store_false",
        help="take pictures that are nearly the same for unrelated ones, as when they show one class",
    )
    pictures.add_argument("--device", help="where the encoder runs; by default, a GPU if there is one")
    add_reading_flags(flags, with_predictions=False)
    return flags


def _short(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _sample(split: str, question: Question) -> list[str]:
    answers = Counter(question.answers).items()
    references = ", ".join(repr(answer) + (f" ×{count}" if count > 1 else "") for answer, count in answers)
    return [split, _short(str(question.id), 24), question.image, _short(question.text, 60), _short(references, 60)]


def print_summary(summary: Summary) -> None:
    samples = Table(["split", "id", "image", "question", "answers"], [_sample(*pair) for pair in summary.samples], 5)
    rows = []
    for name, split in summary.splits.items():
        share = "" if split.answerable is None else percent(split.answerable)
        rows.append([name, f"{split.questions:,}", f"{split.images:,}", share if split.answered else "no answers"])
    sizes = Table(["split", "questions", "images", "answerable %"], rows)
    show("\n".join([*summary.read, "", str(samples), "", str(sizes), *summary.notes]))


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser().parse_args(arguments)
    split = {name: files for name, *files in options.split}
    if len(split) < len(options.split):
        raise InputError("--split may be given once for each name; list all its files after the name")
    options.split = split
    print_summary(run_with_workers(lambda: api.prepare(**vars(options)), options.device))


if __name__ == "__main__":
    run_command(main)
