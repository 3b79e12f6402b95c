"""Whole runs on synthetic images that repeat, where a careless split would break the guarantee of `--risk`.

An image is 64 random numbers, which show its class so weakly that an honest model errs about half the time. But a
model can learn each one by heart.
"""

import csv
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa import Predictor, api

QUESTION = "What is it?"
CLASSES = 4
WIDTH = 64
_SIGNAL = 1.1
# A model that is quick to train, and free to learn by heart.
SETTINGS = {
    "method": "baseline",
    "epochs": 6,
    "lr": 0.01,
    "width": 256,
    "joint": "film",
    "keep": "last",
    "device": "cpu",
}
SETTINGS |= {f"{part}_dropout": 0.0 for part in ("attention", "classifier", "feature", "question")}


class Repeats(NamedTuple):
    """A way in which a data set repeats its images."""

    label: str
    subjects: int
    images: int  # of each subject
    noise: float  # by which they differ
    has_column: bool = False  # whether the table names each image's subject, as `patient_id`


KINDS = (
    Repeats("each image under two names", 1500, 2, 0.0),
    Repeats("five similar images of each patient, with a `patient_id`", 600, 5, 0.3, has_column=True),
    Repeats("the same without the column", 600, 5, 0.3),
    Repeats("the same, less alike: noise 0.5 for 0.3", 600, 5, 0.5),
)


def toy_images(random: np.random.Generator, count: int) -> tuple[NDArray, NDArray]:
    """Draw the features [count, 1, WIDTH] of some images, and their classes [count]."""
    classes = random.integers(CLASSES, size=count)
    return random.normal(size=(count, 1, WIDTH)) + _SIGNAL * np.eye(WIDTH)[classes, None], classes


def write_source(folder: Path, kind: Repeats, random: np.random.Generator) -> list[dict[str, Any]]:
    """Write each image's features under `folder`, and return the rows of a table of questions."""
    (folder / "features").mkdir(parents=True)
    rows = []
    names = iter(random.permutation(kind.subjects * kind.images))
    for subject, (image, answer) in enumerate(zip(*toy_images(random, kind.subjects), strict=True)):
        for _ in range(kind.images):
            row = {"image": f"p{next(names)}", "question": QUESTION, "answer": f"class {answer}"}
            np.save(folder / "features" / row["image"], image + kind.noise * random.normal(size=image.shape))
            if kind.has_column:
                row["patient_id"] = subject
            rows.append(row)
    return rows


def write_table(path: Path, rows: list[dict[str, Any]]) -> Path:
    """Write the rows as a CSV file, and return its path."""
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def on_new_images(run: Path, risks: NDArray, noise: float, random: np.random.Generator) -> tuple[NDArray, NDArray]:
    """Return, for each risk, the fraction of 4,000 new images that is answered, and those answers' error rate."""
    images, classes = toy_images(random, 4000)
    features = list(images + noise * random.normal(size=images.shape))
    predictor = Predictor(run, "cpu")
    coverage = []
    errors = []
    for risk in risks:
        wrong = []  # for each answered question
        if predictor.trained.guarantee(risk).threshold is not None:
            answers = predictor.ask_many([QUESTION] * 4000, features=features, risk=risk, top=1)
            pairs = zip(answers, classes, strict=True)
            wrong = [answer.answer != f"class {label}" for answer, label in pairs if answer.answer]
        coverage.append(len(wrong) / 4000)
        errors.append(np.mean(wrong) if wrong else 0.0)
    return np.array(coverage), np.array(errors)


def whole_run(kind: Repeats, seed: int, risks: NDArray, **preparing: Any) -> tuple[NDArray, NDArray]:
    """Prepare synthetic data, train on it, and return `on_new_images`. `preparing` goes to `api.prepare`."""
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = write_table(folder / "questions.csv", write_source(folder, kind, random))
        data = api.prepare(table, features=folder / "features", out=folder / "data", **preparing)
        api.train(data, folder / "run", seed=seed, **SETTINGS)
        return on_new_images(folder / "run", risks, kind.noise, random)
