"""Answers one question, or a file or a split of them, as a table or for the VQA, VizWiz or GQA challenge."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fastvqa.engine.plugins import ROLES
from fastvqa.flags import add_reading_flags, run_parser
from fastvqa.ingest.feature_arrays import read_array
from fastvqa.reliability.prior import PRIORS
from fastvqa.serve import submission
from fastvqa.serve.predictor import Predictor
from fastvqa.utils.console import Table, log, run_command, show
from fastvqa.utils.errors import InputError

_OF_ONE = {"question", "choices", "image", "boxes", "attention", "json"}
_OF_BOTH = {"run", "device", *ROLES, "risk", "top", "features"}


def parser() -> argparse.ArgumentParser:
    flags = run_parser("predict", __doc__)
    flags.add_argument("run", type=Path, metavar="RUN")
    flags.add_argument(
        "--risk", type=float, metavar="R", help="answer only where val shows that such answers err at most this often"
    )
    flags.add_argument("--top", type=int, metavar="N", help="how many answers to list: 5 for one question, else 1")
    flags.add_argument(
        "--features",
        type=Path,
        action="append",
        metavar="PATH",
        help="one image's .npy, .npz or .pth file; with --questions, what prepare takes, once for each path",
    )
    one = flags.add_argument_group("one question")
    one.add_argument("--question", metavar="TEXT")
    one.add_argument("--choices", nargs="+", metavar="TEXT", help="answer with one of these")
    one.add_argument("--image", type=Path, metavar="FILE")
    one.add_argument("--boxes", type=Path, metavar="FILE.npy", help="[regions, 4] as shares of the sides, for LXMERT")
    one.add_argument("--attention", type=Path, metavar="FILE.png", help="draw where the model looked in --image")
    one.add_argument("--json", action="store_true")
    many = flags.add_argument_group("many questions")
    many.add_argument(
        "--questions", type=Path, nargs="+", metavar="FILE", help="a file that prepare reads, or its shards"
    )
    many.add_argument("--images", type=Path, metavar="DIR", help="their pictures, unless the file holds them")
    many.add_argument("--split", metavar="NAME", help="in the place of --questions, a split of --data")
    many.add_argument("--data", type=Path, help="prepared data; by default, the run's own")
    many.add_argument("--out", type=Path, metavar="FILE", help="a table if it ends in .csv, and otherwise JSON")
    many.add_argument(
        "--format", choices=submission.FORMATS, help="of the JSON; by default vqa, or vizwiz for VizWiz's images"
    )
    many.add_argument("--confidence", action="store_true", help="add each answer's confidence to the JSON")
    many.add_argument("--prior", choices=PRIORS, default="train", help="correct answers towards this prior")
    add_reading_flags(flags, with_predictions=False)
    return flags


def _answer_question(predictor: Predictor, options: argparse.Namespace) -> None:
    inputs = {
        "features": options.features and options.features[-1],
        "boxes": options.boxes and read_array(options.boxes),
    }
    inputs["choices"] = options.choices
    image = None if options.attention and options.features else options.image  # then it is only to be drawn on
    top = 5 if options.top is None else options.top
    answer = predictor.ask(options.question, image, risk=options.risk, top=top, **inputs)
    if options.attention:
        from fastvqa.serve.answering import write_attention

        attention = predictor.attention(options.question, image, **inputs)
        write_attention(predictor, options.image, attention, options.attention)
    synthetic = predictor.trained.config.data.path is None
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
    given = {name for name, value in vars(options).items() if value != flags.get_default(name)} - _OF_BOTH
    if "out" in given and given.isdisjoint(_OF_ONE):
        from fastvqa import api  # here, since one question needs neither the readers nor training

        api.predict(**{name: value for name, value in vars(options).items() if name not in _OF_ONE})
        return
    if "question" not in given or given - _OF_ONE:
        flags.error("give either --question with its image, or --out with --questions or --split; no flag of the other")
    if options.attention and not (options.image and options.attention.suffix.lower() == ".png"):
        flags.error("--attention takes a .png file to write, and needs --image to draw on")
    if options.attention and options.attention.exists():
        raise InputError(f"{options.attention} already exists; choose another --attention")
    classes = {role: getattr(options, role) for role in ROLES}
    _answer_question(Predictor(options.run, options.device, **classes, load_encoder=not options.features), options)


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
