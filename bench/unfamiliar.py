"""`python -m bench.unfamiliar RUN PHOTOS RADIOLOGY`: what a run on VQA-Med answers at a risk of 0.1 that it should not.

PHOTOS is prepared data of images that are no scans, and RADIOLOGY is VQA-RAD; both with the run's encoder.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from fastvqa import Predictor
from fastvqa.data.questions import Questions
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
OFF_TOPIC = (
    "is this a banana?",
    "is the patient going to die?",
    "what is on the left side of the sofa?",
    "what colour is the chair?",
    "how many pillows are on the bed?",
)


def row(label: str, trained: TrainedModel, questions: Questions, store: FeatureStore | None) -> list[str]:
    """Return a row of the table: how many questions are flagged as out-of-distribution, and how many are answered."""
    predictions = trained.predict(questions, store, risk=RISK)
    return [
        label,
        f"{len(questions):,}",
        f"{100 * (1 - predictions.familiar.mean()):.1f}",
        f"{predictions.answered.sum():,}",
    ]


def cpu_seconds(job: Callable[[], object]) -> float:
    """Return the processor time that a call takes."""
    start = time.process_time()
    job()
    return time.process_time() - start


def cost_of_the_check(evaluator: Evaluator, fingerprints: TrainingFingerprints | None, test: Questions) -> str:
    """Return a sentence on what the out-of-distribution check costs in coverage, ECE and time.

    It calibrates the model again with and without the check, and leaves it without.
    """
    trained = evaluator.trained
    checks = {"on": trained.scorer.familiarity, "off": None}
    times: dict[str, list[float]] = {"on": [], "off": []}
    for _ in range(9):
        for state in ("off", "on"):
            trained.scorer.familiarity = checks[state]
            times[state].append(cpu_seconds(lambda: trained.predict(evaluator.split("val"), evaluator.store)))
    coverage = {}
    ece = {}
    for state in ("on", "off"):
        trained.scorer.familiarity = checks[state]
        evaluator.fit("val", fingerprints)
        predictions = trained.predict(test, evaluator.store, risk=RISK)
        coverage[state] = 100 * predictions.answered.mean()
        ece[state] = metrics.ece(predictions.confidence, predictions.outcomes(test).correct)
    added_time = min(times["on"]) / min(times["off"]) - 1
    return (
        f"On its own test, the check takes coverage from {coverage['off']:.1f}% to {coverage['on']:.1f}%, and the ECE "
        f"from {ece['off']:.3f} to {ece['on']:.3f}. It adds {added_time:.0%} to the time of answering val."
    )


def artificial_images(trained: TrainedModel) -> FeatureStore:
    """Encode a black image, whose key is "0", and eight images of noise in grey and in colour."""
    random = np.random.default_rng(0)
    images = [Image.new("RGB", (224, 224))]
    for shape in [(224, 224), (224, 224, 3)] * 4:
        images.append(Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)))
    encoder = Encoder(trained.config.encoder, trained.model.device)
    keys = [str(index) for index in range(len(images))]
    return FeatureStore.in_memory(list(encoder(images, keys)), "made")


def main() -> None:
    """Ask the run about each kind of input, and write the table into the manual."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "photos", "radiology"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    trained = Predictor(options.run, "cpu").trained
    photos = open_data(options.photos)
    radiology = open_data(options.radiology)
    evaluator = Evaluator(trained)
    test = evaluator.split("test")
    artificial_store = artificial_images(trained)

    def about(images: Sequence[str]) -> Questions:
        return Questions.of(question._replace(image=image) for question, image in zip(test, cycle(images)))

    off_topic = Questions.of(question._replace(text=text) for question in test[:100] for text in OFF_TOPIC)
    rows = [
        row("its own test", trained, test, evaluator.store),
        row("its test questions, of photos", trained, about(list(photos.store.rows)), photos.store),
        row("the same, of a black image", trained, about(["0"]), artificial_store),
        row("the same, of noise", trained, about(list(artificial_store.rows)[1:]), artificial_store),
        row("five questions about something else, of 100 scans", trained, off_topic, evaluator.store),
        row("VQA-RAD's test", trained, radiology.split("test"), radiology.store),
    ]
    lines = table(["Input", "Questions", "Flagged, %", f"Answered at a risk of {RISK:g}"], rows)
    fingerprints = training_fingerprints(RunFolder(options.run), evaluator.data)
    cost = cost_of_the_check(evaluator, fingerprints, test)
    replace_block(DOCS / "benchmarks/confidence.md", "unfamiliar", [*lines, "", cost])


if __name__ == "__main__":
    main()
