"""Whole runs on synthetic pictures that repeat, where a careless cut would break the promise of `--risk`.

A picture is 64 random numbers, which show its class so weakly that an honest model errs about half the time. But a
model can learn each one by heart.
"""

import csv
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa import Predictor, api

QUESTION, CLASSES, WIDTH = "What is it?", 4, 64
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
    label: str
    subjects: int
    pictures: int  # of each
    noise: float  # by which they differ
    has_column: bool = False


KINDS = (
    Repeats("each picture under two names", 1500, 2, 0.0),
    Repeats("five similar pictures of each patient, with a `patient_id`", 600, 5, 0.3, has_column=True),
    Repeats("the same without the column", 600, 5, 0.3),
    Repeats("the same, less alike: noise 0.5 for 0.3", 600, 5, 0.5),
)


def toy_pictures(random: np.random.Generator, count: int) -> tuple[NDArray, NDArray]:
    classes = random.integers(CLASSES, size=count)
    return random.normal(size=(count, 1, WIDTH)) + _SIGNAL * np.eye(WIDTH)[classes, None], classes


def write_source(folder: Path, kind: Repeats, random: np.random.Generator) -> list[dict[str, Any]]:
    """Writes the features, and returns a row for each picture."""
    (folder / "features").mkdir(parents=True)
    rows, names = [], iter(random.permutation(kind.subjects * kind.pictures))
    for subject, (picture, answer) in enumerate(zip(*toy_pictures(random, kind.subjects), strict=True)):
        for _ in range(kind.pictures):
            row = {"image": f"p{next(names)}", "question": QUESTION, "answer": f"class {answer}"}
            np.save(folder / "features" / row["image"], picture + kind.noise * random.normal(size=picture.shape))
            rows.append(row | ({"patient_id": subject} if kind.has_column else {}))
    return rows


def write_table(path: Path, rows: list[dict[str, Any]]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def on_new_pictures(run: Path, risks: NDArray, noise: float, random: np.random.Generator) -> tuple[NDArray, NDArray]:
    """For each risk, the share of 4,000 new pictures that is answered, and how often those answers err."""
    pictures, classes = toy_pictures(random, 4000)
    pictures, predictor = list(pictures + noise * random.normal(size=pictures.shape)), Predictor(run, "cpu")
    coverage, errors = [], []
    for risk in risks:
        is_promised = predictor.trained.guarantee(risk).threshold is not None
        answers = predictor.ask_many([QUESTION] * 4000, features=pictures, risk=risk, top=1) if is_promised else []
        wrong = [answer.answer != f"class {c}" for answer, c in zip(answers, classes, strict=False) if answer.answer]
        coverage.append(len(wrong) / 4000)
        errors.append(np.mean(wrong or [0]))
    return np.array(coverage), np.array(errors)


def whole_run(kind: Repeats, seed: int, risks: NDArray, **preparing: Any) -> tuple[NDArray, NDArray]:
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = write_table(folder / "questions.csv", write_source(folder, kind, random))
        data = api.prepare(table, features=folder / "features", out=folder / "data", **preparing)
        api.train(data, folder / "run", seed=seed, **SETTINGS)
        return on_new_pictures(folder / "run", risks, kind.noise, random)
