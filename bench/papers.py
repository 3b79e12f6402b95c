"""`python -m bench.papers STUDY...`: GLEN as published and the papers' backbones on VQA-Med, for the manual.

The manual's tables are from a CPU in float32, on data that was prepared with `--precision fp32`. Nothing was tuned for
the ensembles, whose other settings were chosen under cross-entropy. The published recipe kept rank 106 of 128. BEiT-3's
settings were chosen on val: with those of the other backbones, it does no better than the wording alone.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fastvqa import api
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel

from .tables import DOCS, over_seeds, replace_block, table

SEEDS = (1, 2, 3)
SHORT = {"batches": "grouped", "keep": "last", "memory": False}  # so val chooses nothing
NARROW = SHORT | {"width": 128, "gru_width": 64, "attention_width": 32, "epochs": 6, "calibration": "none"}
# β and the ratio are the paper's for Pythia, the nearest of its backbones to UpDn.
PUBLISHED = {"loss": "bce", "kl_temperatures": [8, 100, 1000], "rank_ratio": 0.9, "average": "logits"}
ENSEMBLES = {
    "baseline": ("baseline", {"method": "baseline"}),
    "ensemble": ("plain ensemble", {"method": "glen", "weighting": "none", "factorise": False}),
    "glen": ("GLEN, our default but dense", {"method": "glen", "factorise": False}),
    "published": ("GLEN as published", {"method": "glen"} | PUBLISHED),
}


class Column(NamedTuple):
    """A column of the ensembles' table. By default it shows a percentage."""

    heading: str
    split: str
    key: str  # in metrics.json
    scale: int = 100
    digits: int = 1


COLUMNS = [
    Column("Accuracy", "test", "accuracy"),
    Column("Mean confidence", "test", "mean_confidence"),
    Column("ECE", "test", "ece", scale=1, digits=3),
    Column("OC", "test", "oc", scale=1, digits=3),
    Column("AUC", "test", "auc"),
    Column("Accuracy on val", "val", "accuracy"),
    Column("ECE on val", "val", "ece", scale=1, digits=3),
]
TINY = SHORT | {"method": "baseline", "width": 64, "layers": 1, "epochs": 4}
# BEiT-3 has no pretrained features to start from. It needs longer, and cannot learn an answer from an image or two.
FROM_PIXELS = TINY | {"layers": 2, "epochs": 30, "min_answer_count": 20}
BACKBONES = {"ban": TINY, "movie-mcan": TINY, "vilbert": TINY, "beit3": FROM_PIXELS}


def ensembles(data: Path, runs: Path) -> list[str]:
    """Train each of ENSEMBLES over the seeds, and return the table of their metrics."""
    lines = []
    for name, (label, choices) in ENSEMBLES.items():
        seeds = api.train(data, runs / name, seeds=SEEDS, resume=True, **NARROW, **choices).metrics.values()
        line = [label]
        for column in COLUMNS:
            values = [seed["splits"][column.split][column.key] for seed in seeds]
            line.append(over_seeds(values, column.scale, column.digits))
        lines.append(line)
    return table(["", *(column.heading for column in COLUMNS)], lines)


def backbones(data: Path, runs: Path) -> list[str]:
    """Train each backbone, and return a table of its accuracy on val with the right images and with wrong ones."""
    dataset = open_data(data)
    val = dataset.split("val")
    images = sorted({question.image for question in val})
    other = dict(zip(images, random.Random(0).sample(images, len(images)), strict=True))
    swapped = Questions.of([question._replace(image=other[question.image]) for question in val])
    lines = []
    for name, choices in BACKBONES.items():
        api.train(data, runs / name, backbone=name, resume=True, **choices)
        trained = TrainedModel.load(RunFolder(runs / name), torch.device("cpu"))
        outcomes = (trained.predict(questions, dataset.store).outcomes(questions) for questions in (val, swapped))
        lines.append([f"`{name}`", *(f"{100 * each.score.mean():.1f}" for each in outcomes)])
    return table(["", "Accuracy on val", "With the images shuffled"], lines)


STUDIES = {"ensembles": ensembles, "backbones": backbones}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the chosen studies, and write their tables into the manual."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=list(STUDIES))
    parser.add_argument("--data", type=Path, default=Path("data/vqa-med"), help="VQA-Med 2019, prepared")
    parser.add_argument("--runs", type=Path, default=Path("runs/papers"), help="finished runs there are not repeated")
    options = parser.parse_args(arguments)
    for study in options.studies:
        replace_block(DOCS / "benchmarks/accuracy.md", study, STUDIES[study](options.data, options.runs))


if __name__ == "__main__":
    main()
