"""`python -m bench.unfamiliar RUN PHOTOS RADIOLOGY`: what a run on VQA-Med answers at a risk of 0.1 that it should not.

PHOTOS is prepared data of pictures that are no scans, and RADIOLOGY is VQA-RAD; both with the run's encoder.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from fastvqa import Predictor
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability import metrics
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.vision.encoder import Encoder

from .tables import DOCS, replace_block, table

RISK = 0.1
ELSEWHERE = (
    "is this a banana?",
    "is the patient going to die?",
    "what is on the left side of the sofa?",
    "what colour is the chair?",
    "how many pillows are on the bed?",
)


def row(label: str, trained: TrainedModel, questions: Sequence[Question], store: FeatureStore | None) -> list[str]:
    said = trained.predict(questions, store, risk=RISK)
    return [label, f"{len(questions):,}", f"{100 * (1 - said.familiar.mean()):.1f}", f"{said.answered.sum():,}"]


def seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def without_the_guard(run: Evaluator, seen: TrainingFingerprints | None, test: Sequence[Question]) -> str:
    """The same run, calibrated as if everything were familiar."""
    trained, guard, figures, times = run.trained, run.trained.scorer.familiarity, [], {}
    for _ in range(9):
        for trained.scorer.familiarity in (None, guard):
            taken = seconds(lambda: trained.predict(run.split("val"), run.store))
            times[trained.scorer.familiarity] = min(taken, times.get(trained.scorer.familiarity, taken))
    for trained.scorer.familiarity in (guard, None):
        run.fit("val", seen)
        said = trained.predict(test, run.store, risk=RISK)
        figures.append((100 * said.answered.mean(), metrics.ece(said.confidence, said.outcomes(test).correct)))
    (coverage, ece), (before, ece_before) = figures
    return (
        f"On its own test, the guard takes coverage from {before:.1f}% to {coverage:.1f}%, and the ECE from "
        f"{ece_before:.3f} to {ece:.3f}. It adds {times[guard] / times[None] - 1:.0%} to the time of answering val."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "photos", "radiology"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    predictor, photos, radiology = (
        Predictor(options.run, "cpu"),
        open_data(options.photos),
        open_data(options.radiology),
    )
    trained, run = predictor.trained, Evaluator(predictor.trained)
    test, random = run.split("test"), np.random.default_rng(0)
    noise = [
        Image.fromarray(random.integers(256, size=size, dtype=np.uint8)) for size in [(224, 224), (224, 224, 3)] * 4
    ]
    made = [Image.new("RGB", (224, 224)), *noise]
    encoder = Encoder(trained.config.encoder, trained.model.device)
    made_store = FeatureStore.in_memory(list(encoder(made, [str(index) for index in range(len(made))])), "made")

    def about(images: Sequence[str]) -> list[Question]:
        return [question._replace(image=image) for question, image in zip(test, cycle(images))]

    elsewhere = [question._replace(text=text) for question in test[:100] for text in ELSEWHERE]
    rows = [
        row("its own test", trained, test, run.store),
        row("its test questions, of photos", trained, about(list(photos.store.rows)), photos.store),
        row("the same, of a black picture", trained, about(["0"]), made_store),
        row("the same, of noise", trained, about(list(made_store.rows)[1:]), made_store),
        row("five questions about something else, of 100 scans", trained, elsewhere, run.store),
        row("VQA-RAD's test", trained, radiology.split("test"), radiology.store),
    ]
    lines = table(["Input", "Questions", "Flagged, %", f"Answered at a risk of {RISK:g}"], rows)
    replace_block(
        DOCS / "confidence.md",
        "unfamiliar",
        [*lines, "", without_the_guard(run, training_fingerprints(RunFolder(options.run), run.data), test)],
    )


if __name__ == "__main__":
    main()
