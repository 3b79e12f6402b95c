"""Answers one question, or a whole split as a table or as a file for the VQA, VizWiz or GQA challenge."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fastvqa.confidence.prior import PRIORS
from fastvqa.data.arrays import read_array
from fastvqa.data.opening import open_data
from fastvqa.inference import evaluation, submission
from fastvqa.inference.predictor import Answer, Predictor
from fastvqa.plugins import ROLES
from fastvqa.report.pictures import draw_attention, fitted
from fastvqa.utils.console import log, print_table, printable, run_command
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import atomically

_DRAWN_SIDE = 768  # pixels


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("python -m fastvqa.predict", description=__doc__, allow_abbrev=False)
    flags.add_argument("run", type=Path, metavar="RUN")
    flags.add_argument(
        "--risk", type=float, metavar="R", help="answer only where val shows that such answers err at most this often"
    )
    flags.add_argument("--top", type=int, metavar="N", help="how many answers to list: 5 for one question, else 1")
    flags.add_argument("--device", help="cpu, cuda or cuda:N; by default, a GPU if there is one")
    for role in ROLES:
        flags.add_argument(f"--{role}", metavar="MODULE:CLASS", help=f"allow the run's own {role} class to be imported")
    one = flags.add_argument_group("one question")
    one.add_argument("--question", metavar="TEXT")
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


def _answer_split(predictor: Predictor, options: argparse.Namespace) -> None:
    trained, out = predictor.trained, options.out
    data = open_data(options.data, trained.data_path)
    store, questions = evaluation.store_for(trained, data), evaluation.named_split(trained.record, data, options.split)
    out.parent.mkdir(parents=True, exist_ok=True)
    predictions = trained.predict(questions, store, prior=options.prior, top=options.top or 1, risk=options.risk)
    if out.suffix.lower() == ".csv":
        submission.write_table(out, questions, predictions)
        form = "as a table"
    else:
        layout = options.format or submission.usual_format(questions)
        submission.write_submission(out, questions, predictions, layout, options.confidence, bool(options.top))
        form = f"in the {layout} format"
    log(f"{len(questions):,} answers to {data.name} data, {form}: {out}")
    if unknown := (~predictions.known).sum():
        log(f"the model knows no word of {unknown:,} of the questions")
    if predictions.promise:
        log(f"it abstains on {(~predictions.answered).sum():,} of them. {predictions.promise.explanation}")


def _answer_question(predictor: Predictor, options: argparse.Namespace) -> None:
    boxes = read_array(options.boxes) if options.boxes else None
    image = None if options.attention and options.features else options.image  # then it is only to be drawn on
    answer = predictor.ask(
        options.question, image, features=options.features, boxes=boxes, risk=options.risk, top=options.top or 5
    )
    if options.attention:
        attention = predictor.attention(options.question, image, features=options.features, boxes=boxes)
        drawn = draw_attention(fitted(predictor.read_picture(options.image), _DRAWN_SIDE), attention)
        options.attention.parent.mkdir(parents=True, exist_ok=True)
        with atomically(options.attention) as draft:
            drawn.save(draft, "PNG")
        meaning = "how much hiding each part lowers the answer's probability"
        log(f"{options.attention} shows {meaning if attention.by_occlusion else 'the attention over the regions'}")
    synthetic = predictor.trained.record.data_path is None
    if options.json:
        top = [{"answer": text, "probability": probability} for text, probability in answer.top]
        print(json.dumps(asdict(answer) | {"top": top, "synthetic": synthetic}, indent=1))
        return
    if synthetic:
        log("this model was trained on synthetic data")
    _print_answer(answer)


def _print_answer(answer: Answer) -> None:
    print(f"{'no answer' if answer.answer is None else printable(answer.answer)} (confidence {answer.confidence:.3f})")
    print(f"{answer.note}\n" if answer.note else "")
    print_table(["answer", "probability"], [[text, f"{probability:.3f}"] for text, probability in answer.top])


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser()
    options = flags.parse_args(arguments)
    one = options.question is not None or any((options.image, options.features, options.attention, options.json))
    many = any((options.data, options.split, options.out, options.format, options.confidence, options.prior != "train"))
    if one == many or (options.question is None and not (options.split and options.out)):
        flags.error("give either --question with its image, or --split and --out, and no flag of the other group")
    if options.attention and not (options.image and options.attention.suffix.lower() == ".png"):
        flags.error("--attention takes a .png file to write, and needs --image to draw on")
    if options.format and options.out.suffix.lower() == ".csv":
        flags.error("--format is for JSON, and --out names a table")
    if options.out and options.out.suffix.lower() in (".xlsx", ".xls", ".tsv", ".parquet"):
        flags.error("--out writes .json or .csv")
    if options.top is not None and options.top < 1:
        raise InputError(f"top must be at least 1, got {options.top}")
    for flag, path in (("--out", options.out), ("--attention", options.attention)):
        if path and path.exists():
            raise InputError(f"{path} already exists; choose another {flag}")
    predictor = Predictor(options.run, options.device, options.backbone, options.method, options.member)
    (_answer_split if many else _answer_question)(predictor, options)


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
