"""Answers one question, or a whole split as a file for the VQA or VizWiz challenge."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastvqa.confidence.prior import PRIORS
from fastvqa.data.arrays import read_array
from fastvqa.data.opening import open_data
from fastvqa.inference import evaluation
from fastvqa.inference.predictor import Answer, Predictor
from fastvqa.plugins import ROLES
from fastvqa.utils.console import log, print_table, printable, run_command
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import write_json


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("python -m fastvqa.predict", description=__doc__, allow_abbrev=False)
    flags.add_argument("run", type=Path, metavar="RUN")
    flags.add_argument("--device", help="cpu, cuda or cuda:N; by default, a GPU if there is one")
    for role in ROLES:
        flags.add_argument(f"--{role}", metavar="MODULE:CLASS", help=f"allow the run's own {role} class to be imported")
    one = flags.add_argument_group("one question")
    one.add_argument("--question", metavar="TEXT")
    one.add_argument("--image", type=Path, metavar="FILE")
    one.add_argument("--features", type=Path, metavar="FILE.npy", help="an array [regions, width]")
    one.add_argument("--boxes", type=Path, metavar="FILE.npy", help="[regions, 4] as shares of the sides, for LXMERT")
    one.add_argument(
        "--risk", type=float, metavar="R", help="answer only where val shows that such answers err at most this often"
    )
    one.add_argument("--top", type=int, default=5, metavar="N", help="how many answers to list")
    one.add_argument("--json", action="store_true")
    many = flags.add_argument_group("a split")
    many.add_argument("--data", type=Path, help="prepared data; by default, the run's own")
    many.add_argument("--split", metavar="NAME")
    many.add_argument("--out", type=Path, metavar="results.json")
    many.add_argument("--format", choices=("vqa", "vizwiz"), help="by default, vizwiz if the images are VizWiz's")
    many.add_argument("--confidence", action="store_true", help="add each answer's confidence")
    many.add_argument("--prior", choices=PRIORS, default="train", help="correct answers towards this prior")
    return flags


def _write_submission(predictor: Predictor, options: argparse.Namespace) -> None:
    trained, out = predictor.trained, options.out
    if out.exists():
        raise InputError(f"{out} already exists; choose another --out")
    data = open_data(options.data, trained.data_path)
    store, questions = evaluation.store_for(trained, data), evaluation.named_split(trained.record, data, options.split)
    out.parent.mkdir(parents=True, exist_ok=True)
    images = [q.named_image or q.image for q in questions]
    layout = options.format or ("vizwiz" if all(name.startswith("VizWiz_") for name in images) else "vqa")
    predictions = trained.predict(questions, store, prior=options.prior)
    entries: list[dict[str, Any]] = [
        ({"image": image} if layout == "vizwiz" else {"question_id": q.id})
        | {"answer": answer}
        | ({"confidence": sure} if options.confidence else {})
        for q, image, answer, sure in zip(
            questions, images, predictions.answers, predictions.confidence.tolist(), strict=True
        )
    ]
    write_json(out, entries)
    log(f"{len(entries):,} answers to {data.name} data, in the {layout} format: {out}")


def _print_answer(answer: Answer) -> None:
    print(f"{'no answer' if answer.answer is None else printable(answer.answer)} (confidence {answer.confidence:.3f})")
    print(f"{answer.note}\n" if answer.note else "")
    print_table(["answer", "probability"], [[text, f"{probability:.3f}"] for text, probability in answer.top])


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser()
    options = flags.parse_args(arguments)
    one = options.question is not None or options.image or options.features or options.risk is not None or options.json
    many = (
        options.data or options.split or options.out or options.format or options.confidence or options.prior != "train"
    )
    if bool(one) == bool(many) or (options.question is None and not (options.split and options.out)):
        flags.error("give either --question with its image, or --split and --out, and no flag of the other group")
    predictor = Predictor(options.run, options.device, options.backbone, options.method, options.member)
    if many:
        _write_submission(predictor, options)
        return
    boxes = read_array(options.boxes) if options.boxes else None
    answer = predictor.ask(
        options.question, options.image, features=options.features, boxes=boxes, risk=options.risk, top=options.top
    )
    synthetic = predictor.trained.record.data_path is None
    if options.json:
        top = [{"answer": text, "probability": probability} for text, probability in answer.top]
        print(json.dumps(asdict(answer) | {"top": top, "synthetic": synthetic}, indent=1))
        return
    if synthetic:
        log("this model was trained on synthetic data")
    _print_answer(answer)


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
