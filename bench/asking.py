"""`python -m bench.asking RUN IMAGES`: how long a user waits, from starting a command to asking many questions.

A command's time is the least of three starts. The manual's figures are of a default run on VQA-Med, which is asked
about VQA-RAD's images. There `train --help` took 1.8 s, and `ask` 6.3 s for the questions that `ask_many` answers.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fastvqa import Predictor
from fastvqa.ingest.names import IMAGE_SUFFIXES, files_under

IMAGES = 32
QUESTIONS = 256
STARTS = 3
T = TypeVar("T")


def timed(job: Callable[[], T]) -> tuple[T, float]:
    """Call `job`, and return its result and the seconds that it took."""
    start = time.perf_counter()
    result = job()
    return result, time.perf_counter() - start


def time_command_starts(run: Path, question: str, image: Path) -> None:
    """Print each command's quickest of a few runs. The commands take turns."""
    commands = {
        "import torch": ["-c", "import torch"],
        "train --help": ["-m", "fastvqa.train", "--help"],
        "predict, one question": ["-m", "fastvqa.predict", str(run), "--image", str(image), "--question", question],
    }

    def seconds(arguments: list[str]) -> float:
        return timed(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))[1]

    rounds = [[seconds(arguments) for arguments in commands.values()] for _ in range(STARTS)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    for name, taken in zip(commands, best, strict=True):
        print(f"{name}: {taken:.2f} s, {taken / best[0]:.2f} times the import")


def time_questions(run: Path, questions: list[str], images: list[Path], other: Path) -> None:
    """Print the times of `ask` and `ask_many` on the same questions, and how closely their answers agree.

    `other` is an image that is not among `images`, for the warm-up.
    """
    one = Predictor(run)
    many = Predictor(run)
    for predictor in (one, many):
        predictor.ask(questions[0], other)  # the first call is slower
    together, seconds = timed(lambda: many.ask_many(questions, images))
    singly = [timed(lambda pair=pair: one.ask(*pair)) for pair in zip(questions, images, strict=True)]
    first = [taken for _, taken in singly[:IMAGES]]  # each image is new, and must be encoded
    later = [taken for _, taken in singly[IMAGES:]]
    print(
        f"ask: {1000 * sum(first) / len(first):.0f} ms for a new image, {1000 * sum(later) / len(later):.1f} ms again"
    )
    print(f"{QUESTIONS} questions: {sum(first + later):.1f} s by ask, {seconds:.1f} s by ask_many")
    pairs = [(a, b) for a, (b, _) in zip(together, singly, strict=True)]
    difference = max(abs(a.confidence - b.confidence) for a, b in pairs)
    print(f"{sum(a.answer == b.answer for a, b in pairs)} answers agree, and confidences within {difference:.1e}")


def main() -> None:
    """Time the commands' starts, and then the run's own training questions."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run on data prepared with --images; its questions are asked")
    parser.add_argument("images", type=Path, help=f"a folder of more than {IMAGES} images")
    options = parser.parse_args()
    train = Predictor(options.run).trained.config.data.open().split("train")
    paths = [options.images / name for name in files_under(options.images, IMAGE_SUFFIXES)]
    questions = [train[index % len(train)].text for index in range(QUESTIONS)]
    time_command_starts(options.run, questions[0], paths[0])
    time_questions(options.run, questions, [paths[index % IMAGES] for index in range(QUESTIONS)], paths[IMAGES])


if __name__ == "__main__":
    main()
