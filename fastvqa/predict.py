"""Answers one question, or a whole split as a table or as a file for the VQA, VizWiz or GQA challenge."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fastvqa.confidence.prior import PRIORS
from fastvqa.data.arrays import read_array
from fastvqa.flags import run_parser
from fastvqa.inference import submission
from fastvqa.inference.predictor import Predictor
from fastvqa.pipeline.answering import answer_split, write_attention
from fastvqa.pipeline.opened import OpenedRun
from fastvqa.utils.console import Table, log, run_command, show
from fastvqa.utils.errors import InputError


def parser() -> argparse.ArgumentParser:
    flags = run_parser("predict", __doc__)
    flags.add_argument("run", type=Path, metavar="RUN")
    flags.add_argument(
        "--risk", type=float, metavar="R", help="answer only where val shows that such answers err at most this often"
    )
    flags.add_argument("--top", type=int, metavar="N", help="how many answers to list: 5 for one question, else 1")
    one = flags.add_argument_group("one question")
    one.add_argument("--question", metavar="TEXT")
    one.add_argument("--choices", nargs="+", metavar="TEXT", help="answer with one of these")
    one.add_argument("--image", type=Path, metavar="FILE")
    one.add_argument("--features", type=Path, metavar="FILE", help="one image's .npy, .npz or .pth file")
    one.add_argument("--boxes", type=Path, metavar="FILE.npy", help="[regions, 4] as shares of the sides, for LXMERT")
    one.add_argument("--attention", type=Path, metavar="FILE.png", help="draw where the model looked in --image")
    one.add_argument("--json", action="store_true")
    many = flags.add_argument_group("a split")
    many.add_argument("--data", type=Path, help="prepared data; by default, the run's own")
    many.add_argument("--split", metavar="NAME")
    many.add_argument("--out", type=Path, metavar="FILE", help="a table if it ends in .csv, and otherwise JSON")
    many.add_argument(
        "--format", choices=submission.FORMATS, help="of the JSON; by default vqa, or vizwiz for VizWiz's images"
    )
    many.add_argument("--confidence", action="store_true", help="add each answer's confidence to the JSON")
    many.add_argument("--prior", choices=PRIORS, default="train", help="correct answers towards this prior")
    return flags


def _answer_question(predictor: Predictor, options: argparse.Namespace) -> None:
    inputs = {"features": options.features, "boxes": options.boxes and read_array(options.boxes)}
    inputs["choices"] = options.choices
    image = None if options.attention and options.features else options.image  # then it is only to be drawn on
    top = 5 if options.top is None else options.top
    answer = predictor.ask(options.question, image, risk=options.risk, top=top, **inputs)
    if options.attention:
        attention = predictor.attention(options.question, image, **inputs)
        write_attention(predictor, options.image, attention, options.attention)
    synthetic = predictor.trained.record.data.path is None
    if options.json:
        listed = [{"answer": text, "probability": probability} for text, probability in answer.top]
        show(json.dumps(asdict(answer) | {"top": listed, "synthetic": synthetic}, indent=1))
        return
    if synthetic:
        log("this model was trained on synthetic data")
    show(f"{'no answer' if answer.answer is None else answer.answer} (confidence {answer.confidence:.3f})")
    show(f"{answer.note}\n" if answer.note else "")
    show(str(Table(["answer", "probability"], [[text, f"{probability:.3f}"] for text, probability in answer.top])))


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser()
    options = flags.parse_args(arguments)
    of_one = options.choices, options.image, options.features, options.attention, options.json
    one = options.question is not None or any(of_one)
    many = any((options.data, options.split, options.out, options.format, options.confidence, options.prior != "train"))
    if one == many or (options.question is None and not (options.split and options.out)):
        flags.error("give either --question with its image, or --split and --out, and no flag of the other group")
    if options.attention and not (options.image and options.attention.suffix.lower() == ".png"):
        flags.error("--attention takes a .png file to write, and needs --image to draw on")
    if options.format and options.out.suffix.lower() == ".csv":
        flags.error("--format is for JSON, and --out names a table")
    if options.out and options.out.suffix.lower() in (".xlsx", ".xls", ".tsv", ".parquet"):
        flags.error("--out writes .json or .csv")
    for flag, path in (("--out", options.out), ("--attention", options.attention)):
        if path and path.exists():
            raise InputError(f"{path} already exists; choose another {flag}")
    predictor = Predictor(options.run, options.device, options.backbone, options.method, options.member)
    if many:
        keywords = {name: getattr(options, name) for name in ("confidence", "prior", "top", "risk")}
        run = OpenedRun(predictor.trained, options.data)
        answer_split(run, options.split, options.out, layout=options.format, **keywords)
    else:
        _answer_question(predictor, options)


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
