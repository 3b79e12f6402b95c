"""Turns questions, answers and images into a data folder for training and evaluation."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from fastvqa.data import encoder
from fastvqa.data.answers import identity
from fastvqa.data.folder import VQADataset, cut_by_image, open_folder
from fastvqa.data.vocabulary import answer_spellings
from fastvqa.ingest import preparation
from fastvqa.ingest.discovery import discover
from fastvqa.ingest.layouts import read_questions
from fastvqa.plugins import resolve
from fastvqa.report.tables import percent
from fastvqa.utils.console import log, print_table, run_command
from fastvqa.utils.device import choose_device
from fastvqa.utils.errors import InputError


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("python -m fastvqa.prepare", description=__doc__, allow_abbrev=False)
    flags.add_argument("source", nargs="?", type=Path, help="a folder with a file or two for each split, or one file")
    flags.add_argument("--out", type=Path, required=True, metavar="DATA", help="the folder to make")
    flags.add_argument(
        "--split",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME FILE", "FILE"),
        help="a split's one file, or its questions and its annotations",
    )
    flags.add_argument("--val-from", metavar="SPLIT", help="move the questions of half this split's images to val")
    images = flags.add_mutually_exclusive_group(required=True)
    images.add_argument("--images", type=Path, metavar="DIR", help="a folder of images, searched with its subfolders")
    images.add_argument(
        "--features",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="TSV files, HDF5 files with their indices, or folders of .npy files",
    )
    images.add_argument("--no-images", action="store_true", help="for a model that sees the question alone")
    flags.add_argument("--encoder", metavar="NAME", help=f"a transformers vision model; by default {encoder.DEFAULT}")
    flags.add_argument("--features-name", metavar="NAME", help="what made the features; a model accepts no others")
    flags.add_argument("--device", help="where the encoder runs; by default, a GPU if there is one")
    return flags


def _splits(options: argparse.Namespace) -> preparation.Splits:
    named: dict[str, list[Path]] = {}
    for name, *files in options.split:
        name = {"valid": "val", "validation": "val"}.get(name.lower(), name.lower())
        if not 1 <= len(files) <= 2 or name in named:
            raise InputError(f"--split {name} takes one or two files, and may be given once")
        named[name] = [Path(file) for file in files]
    preparation.check_names(list(named))
    if options.source is None and not named:
        raise InputError("give a SOURCE folder or file, or --split NAME FILE")
    splits, notes = discover(options.source, skip=named) if options.source else ({}, [])
    for note in notes:
        log(note)
    splits |= {name: read_questions(paths) for name, paths in named.items()}
    if name := options.val_from:
        if "val" in splits or name not in splits:
            raise InputError(f"--val-from needs a split {name!r} and no val, and the splits are {', '.join(splits)}")
        splits["val"], splits[name] = cut_by_image(splits[name], 0.5)
        if not splits[name]:
            raise InputError(f"--val-from {name} needs at least two images there")
    return splits


def print_summary(data: VQADataset) -> None:
    """The vocabulary here is the one that training builds under its default settings."""
    known: set[str] | None = None
    official, notes = False, []
    if "train" in data.answered:
        settings = resolve({}, data.sizes["train"])
        train = data.split("train")
        if "val" not in data.sizes:
            train = cut_by_image(train, settings.holdout)[1] or train
            notes.append(f"There is no val, so training holds out {settings.holdout:.0%} of the training images.")
        official = any(q.official for q in train)
        known = {identity(answer, official) for answer in answer_spellings(train, settings.min_answer_count)}
        notes.append(
            f"Vocabulary under the {settings.preset} preset: {len(known):,} answers, "
            f"{len({q.type for q in train}):,} question types."
        )
    rows = []
    for name in data.sizes:
        questions, share = data.split(name), "" if name in data.answered else "no answers"
        if known is not None and name in data.answered:
            share = percent(
                sum(any(identity(a, official) in known for a in q.answers) for q in questions) / len(questions)
            )
        rows.append([name, f"{len(questions):,}", f"{len({q.image for q in questions} - {''}):,}", share])
    print_table(["split", "questions", "images", "answerable %"], rows)
    if data.store and data.encoder:
        fewest, most = data.store.counts.min(), data.store.counts.max()
        regions = f"{fewest}" if fewest == most else f"{fewest} to {most}"
        notes.append(
            f"Features ({data.encoder['name']}): {len(data.store.counts):,} images, "
            f"{regions} regions of width {data.store.width}."
        )
    print(*notes, sep="\n")


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser()
    options = flags.parse_args(arguments)
    if (options.encoder and not options.images) or (options.features_name and not options.features):
        flags.error("--encoder goes with --images, and --features-name with --features")
    preparation.check_free(options.out)
    splits = _splits(options)
    with ExitStack() as stack:
        images: preparation.Images | None = None
        if options.images:
            images = preparation.Pictures(
                options.images, options.encoder or encoder.DEFAULT, choose_device(options.device)
            )
        elif options.features:
            images = preparation.Imported(options.features, options.features_name or "imported features", stack)
        preparation.prepare(options.out, splits, images)
    del splits
    print_summary(open_folder(options.out))


if __name__ == "__main__":
    run_command(main)
