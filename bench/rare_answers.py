"""`python -m bench.rare_answers QUESTIONS...`: accuracy on 1,000 rare answers among so many synthetic questions.

Each rare answer has two training images. All other questions have one of 20 common answers.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from fastvqa import api
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.folder import write_folder
from fastvqa.data.question import Question
from fastvqa.data.question_types import with_types
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store_writer import StoreWriter

RARE = 1000
COMMON = 20
WIDTH = 64
NOISE = 0.6  # by which the images of an answer differ
SETTINGS = {"epochs": 2, "width": 64, "word_width": 16, "device": "cpu"}


def write_data(folder: Path, questions: int, wordings: int) -> None:
    """Write prepared data in which an answer always goes with the same one of the `wordings`."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(RARE + COMMON, 1, WIDTH))
    rare = np.arange(RARE)
    answers = {
        "train": np.r_[rare, rare, RARE + np.arange(questions - 2 * RARE) % COMMON],
        "val": np.r_[rare, RARE + np.arange(1000) % COMMON],
        "rare": rare,
        "common": RARE + np.arange(1000) % COMMON,
    }
    splits: dict[str, list[Question]] = {name: [] for name in answers}
    folder.mkdir()
    with StoreWriter(folder) as writer:
        for name, own in answers.items():
            for number, answer in enumerate(random.permutation(own).tolist()):
                image = f"{name}{number}"
                writer.add(Regions(image, centres[answer] + NOISE * random.normal(size=(1, WIDTH))), "")
                splits[name].append(Question(number, image, f"What is part{answer % wordings}?", (f"thing {answer}",)))
    tables = {name: Questions.of(questions) for name, questions in splits.items()}
    write_folder(folder, *with_types(tables), EncoderConfig("imported", "synthetic"), near=False)


def main() -> None:
    """Train at each size, and print the accuracy on rare and on common answers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+", type=int, metavar="QUESTIONS")
    parser.add_argument("--wordings", type=int, default=1, help="different questions that are asked")
    options = parser.parse_args()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            write_data(Path(scratch, "data"), size, options.wordings)
            splits = api.train(Path(scratch, "data"), Path(scratch, "run"), **SETTINGS).metrics["splits"]
        print(f"{size:,} questions: rare {splits['rare']['accuracy']:.1%}, common {splits['common']['accuracy']:.1%}")


if __name__ == "__main__":
    main()
