"""`python -m bench.asking RUN IMAGES`: `Predictor.ask_many` against `ask`, on 256 questions about 32 pictures."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

from fastvqa import Predictor
from fastvqa.inference.predictor import Answer
from fastvqa.ingest.names import IMAGE_SUFFIXES, files_under

PICTURES, QUESTIONS = 32, 256


def timed(label: str, ask: Callable[[], list[Answer]]) -> tuple[list[Answer], float]:
    start, cpu_start = time.perf_counter(), time.process_time()
    answers = ask()
    cpu_seconds = time.process_time() - cpu_start
    print(f"{label}: {time.perf_counter() - start:.2f} s, and {cpu_seconds:.2f} s of CPU")
    return answers, cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run on data prepared with --images; its questions are asked")
    parser.add_argument("images", type=Path)
    options = parser.parse_args()
    predictor = Predictor(options.run)
    train = predictor.trained.record.data.open().split("train")
    names = files_under(options.images, IMAGE_SUFFIXES)[:PICTURES]
    questions = [train[index % len(train)].text for index in range(QUESTIONS)]
    images = [options.images / names[index % len(names)] for index in range(QUESTIONS)]
    predictor.ask(questions[0], images[0])  # loads the encoder
    together, fast = timed("ask_many", lambda: predictor.ask_many(questions, images))
    singly, slow = timed("ask", lambda: list(map(predictor.ask, questions, images)))
    pairs = list(zip(together, singly, strict=True))
    print(
        f"{slow / fast:.1f} times less CPU; {sum(a.answer == b.answer for a, b in pairs)} of {QUESTIONS} answers agree"
    )
    print(f"confidences differ by at most {max(abs(a.confidence - b.confidence) for a, b in pairs):.1e}")


if __name__ == "__main__":
    main()
