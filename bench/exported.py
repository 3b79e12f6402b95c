"""`python -m bench.exported RUN EXPORT`: how closely the ONNX example follows a run, and how soon it starts.

The first answer's time is the least of five starts, with the files in the system's cache. `--split` asks each question
at the risks 0.1, 0.2 and 1. The graph computes in float32, so it follows a run in int8 only as closely as float32 does.
"""

import argparse
import os
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa import Predictor
from fastvqa.reliability import metrics
from fastvqa.runs.evaluator import Evaluator
from fastvqa.serve.model_images import open_encoder

from .asking import timed

EXAMPLE = Path(__file__).parents[1] / "examples/onnx_answer.py"
RISKS = (0.1, 0.2, 1.0)
STARTS = 5


def _cache_last_call(run: Callable[..., Any]) -> Callable[..., Any]:
    """Cache an ONNX session's last result. The risk is no input of the graph, so one call serves every risk."""
    last: dict[bytes, Any] = {}

    def cached(names: None, inputs: dict[str, np.ndarray]) -> Any:
        key = b"".join(array.tobytes() for array in inputs.values())
        if key not in last:
            last.clear()
            last[key] = run(names, inputs)
        return last[key]

    return cached


def compare_answers(run: Path, export: Path, split: str) -> None:
    """Print how the answers of the run, at its own precision and in float32, differ from ONNX's on a split."""
    own = Predictor(run)
    in_float32 = Predictor(run)
    graph = runpy.run_path(str(EXAMPLE))["Model"](export)
    in_float32.images.encoder = open_encoder(in_float32.trained, precision="fp32")
    evaluator = Evaluator(own.trained)
    assert evaluator.store is not None
    questions = evaluator.split(split)
    paths = [evaluator.store.entries[evaluator.store.rows[q.image]].path for q in questions]
    found = {name: {risk: [] for risk in RISKS} for name in ("the run", "the run in float32", "ONNX")}
    graph.session.run = _cache_last_call(graph.session.run)
    for question, path in zip(questions, paths, strict=True):
        for risk in RISKS:
            for name, predictor in (("the run", own), ("the run in float32", in_float32)):
                found[name][risk].append(vars(predictor.ask(question.text, path, risk=risk)))
            found["ONNX"][risk].append(graph.ask(question.text, path, risk))
    for name, by_risk in found.items():
        pairs = [pair for risk in RISKS for pair in zip(by_risk[risk], found["ONNX"][risk], strict=True)]
        differing = sum(a["answer"] != b["answer"] or a["familiar"] != b["familiar"] for a, b in pairs)
        gap = max(abs(a["confidence"] - b["confidence"]) for a, b in pairs)
        print(f"{name}: {differing} of {len(pairs):,} results differ from ONNX's, and confidences by up to {gap:.1e}")
        for risk, rows in by_risk.items():
            answered = np.array([row["answer"] is not None for row in rows])
            confidence = np.array([row["confidence"] for row in rows])
            outcomes = metrics.Outcomes.of(questions, [row["answer"] or "" for row in rows], confidence)
            error = 1 - outcomes.score[answered].mean()
            ece = metrics.ece(confidence, outcomes.correct)
            line = f"  at risk {risk}: answers {answered.mean():.1%}, errs {error:.1%}"
            if risk == 1:
                line += f", ECE {ece:.3f}"
            print(line)


def time_first_answer(export: Path, image: Path, rival: list[Path] | None) -> None:
    """Print how long each command takes to give one answer. The commands take turns.

    `rival` is the checkout of another release and a run of that release, to time as well.
    """
    question = "what plane is this?"
    flags = "--image", image, "--question", question
    here = EXAMPLE.parents[1]
    # Each command's checkout, and its arguments to Python.
    commands = {
        "the ONNX example": (here, [EXAMPLE, export, image, question]),
        "predict": (here, ["-m", "fastvqa.predict", export, *flags]),
    }
    if rival:
        rival_checkout, rival_run = rival
        commands["the rival's predict"] = (rival_checkout, ["-m", "fastvqa.predict", rival_run, *flags])

    def seconds(checkout: Path, arguments: list[Any]) -> float:
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "kernels")])}
        return timed(lambda: subprocess.run(command, cwd=checkout, env=environment, check=True, capture_output=True))[1]

    rounds = [[seconds(*command) for command in commands.values()] for _ in range(STARTS)]
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {min(times):.2f} s, at most {max(times):.2f}")


def main() -> None:
    """Run the measurements that the flags ask for."""

    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=path, help="a run on data prepared with --images")
    parser.add_argument("export", type=path, help="its export, with --onnx")
    parser.add_argument("--split", help="compare their answers on this split")
    parser.add_argument("--image", type=path, help="time the first answer about this image")
    parser.add_argument("--rival", type=path, nargs=2, metavar=("CHECKOUT", "RUN"), help="also time another release")
    options = parser.parse_args()
    if options.image:
        time_first_answer(options.export, options.image, options.rival)
    if options.split:
        compare_answers(options.run, options.export, options.split)


if __name__ == "__main__":
    main()
