"""Answers one question, or a file or a split of them, as a table or for the VQA, VizWiz or GQA challenge."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastvqa.engine.plugins import ROLES
from fastvqa.flags import add_reading_flags, run_parser
from fastvqa.ingest.feature_arrays import read_array
from fastvqa.reliability.prior import PRIORS
from fastvqa.runs import submission
from fastvqa.serve.predictor import DEFAULT_TOP, Answer, Predictor
from fastvqa.utils.console import Table, run_command, show, warn
from fastvqa.utils.errors import InputError

# The command answers either one question or many. These flags serve only the first way, and these serve both.
_FLAGS_FOR_ONE = {"question", "choices", "image", "boxes", "attention", "json"}
_FLAGS_FOR_BOTH = {"run", "device", *ROLES, "risk", "min_confidence", "top", "features"}


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    flags = run_parser("predict", __doc__)
    flags.add_argument("run", type=Path, metavar="RUN", help="a finished run, or an exported model")
    flags.add_argument(
        "--risk", type=float, metavar="R", help="answer only where val shows that such answers err at most this often"
    )
    flags.add_argument(
        "--min-confidence",
        type=float,
        metavar="P",
        help="abstain below this confidence, which guarantees no error rate",
    )
    flags.add_argument(
        "--top", type=int, metavar="N", help=f"how many answers to list: {DEFAULT_TOP} for one question, else 1"
    )
    flags.add_argument(
        "--features",
        type=Path,
        action="append",
        metavar="PATH",
        help="one image's .npy, .npz or .pth file; with --questions, what prepare takes, once for each path",
    )
    _add_flags_for_one(flags)
    _add_flags_for_many(flags)
    return flags


def _add_flags_for_one(flags: argparse.ArgumentParser) -> None:
    one = flags.add_argument_group("one question")
    one.add_argument("--question", metavar="TEXT", help="the question to ask")
    one.add_argument("--choices", nargs="+", metavar="TEXT", help="answer with one of these")
    one.add_argument("--image", type=Path, metavar="FILE", help="the image that it is about")
    one.add_argument(
        "--boxes", type=Path, metavar="FILE.npy", help="[regions, 4] as fractions of the sides, for LXMERT"
    )
    one.add_argument("--attention", type=Path, metavar="FILE.png", help="draw where the model looked in --image")
    one.add_argument("--json", action="store_true", help="print the answer as JSON")


def _add_flags_for_many(flags: argparse.ArgumentParser) -> None:
    many = flags.add_argument_group("many questions")
    many.add_argument(
        "--questions", type=Path, nargs="+", metavar="FILE", help="a file that prepare reads, or its shards"
    )
    many.add_argument("--images", type=Path, metavar="DIR", help="their images, unless the file holds them")
    many.add_argument("--split", metavar="NAME", help="in the place of --questions, a split of --data")
    many.add_argument("--data", type=Path, help="prepared data; by default, the run's own")
    many.add_argument("--out", type=Path, metavar="FILE", help="a table if it ends in .csv, and otherwise JSON")
    many.add_argument(
        "--format", choices=submission.FORMATS, help="of the JSON; by default vqa, or vizwiz for VizWiz's images"
    )
    many.add_argument("--confidence", action="store_true", help="add each answer's confidence to the JSON")
    many.add_argument("--prior", choices=PRIORS, default="train", help="correct answers towards this prior")
    add_reading_flags(flags, with_predictions=False)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or else with those of the command line."""
    flags = parser()
    options = flags.parse_args(arguments)
    given = {name for name, value in vars(options).items() if value != flags.get_default(name)}
    given_for_one = given & _FLAGS_FOR_ONE
    given_for_many = given - _FLAGS_FOR_ONE - _FLAGS_FOR_BOTH
    if "out" in given and not given_for_one:
        _answer_many(options)
        return
    if "question" not in given or given_for_many:
        flags.error("give either --question with its image, or --out with --questions or --split; no flag of the other")
    if options.attention:
        if not options.image or options.attention.suffix.lower() != ".png":
            flags.error("--attention takes a .png file to write, and needs --image to draw on")
        if options.attention.exists():
            raise InputError(f"{options.attention} already exists; choose another --attention")
    _answer_one(options)


def _answer_many(options: argparse.Namespace) -> None:
    from fastvqa import api  # imported here, since one question needs neither the file readers nor training

    keywords = {name: value for name, value in vars(options).items() if name not in _FLAGS_FOR_ONE}
    api.predict(**keywords)


def _answer_one(options: argparse.Namespace) -> None:
    """Answer `--question` on the terminal, and draw where the model looked if that is asked for."""
    classes = {role: getattr(options, role) for role in ROLES}
    predictor = Predictor(options.run, options.device, **classes, load_encoder=not options.features)
    inputs: dict[str, Any] = {"image": options.image, "choices": options.choices}
    if options.features:
        inputs["features"] = options.features[-1]
    if options.boxes:
        inputs["boxes"] = read_array(options.boxes)
    if options.features and options.attention:
        inputs["image"] = None  # the model reads the features, and --image is only drawn on
    top = DEFAULT_TOP if options.top is None else options.top
    answer = predictor.ask(
        options.question, risk=options.risk, min_confidence=options.min_confidence, top=top, **inputs
    )
    if options.attention:
        from fastvqa.serve.answering import write_attention

        attention = predictor.attention(options.question, **inputs)
        write_attention(predictor, options.image, attention, options.attention)
    is_synthetic = predictor.trained.config.data.path is None
    if options.json:
        _show_as_json(answer, is_synthetic)
        return
    if is_synthetic:
        warn("this model was trained on synthetic data")
    _show_as_text(answer)


def _show_as_json(answer: Answer, is_synthetic: bool) -> None:
    top = [{"answer": text, "probability": probability} for text, probability in answer.top]
    show(json.dumps(asdict(answer) | {"top": top, "synthetic": is_synthetic}, indent=1))


def _show_as_text(answer: Answer) -> None:
    headline = "no answer" if answer.answer is None else answer.answer
    show(f"{headline} (confidence {answer.confidence:.3f})")
    if answer.note:
        show(answer.note)
    if answer.suggestion:
        show(f'The nearest supported question is "{answer.suggestion}"')
    rows = [[text, f"{probability:.3f}"] for text, probability in answer.top]
    show(f"\n{Table(['answer', 'probability'], rows)}")


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
