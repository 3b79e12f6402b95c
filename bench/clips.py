"""`python -m bench.clips`: how often `--risk` is broken on clips of frames that no group column names.

Each draw trains a run on some clips, and then calibrates it on others. Both then answer images of new subjects.
"""

import argparse
import csv
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance

from fastvqa import Predictor, api
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.ingest.prepared import open_data
from fastvqa.runs import finishing

from . import leaks
from .tables import DOCS, replace_block, table

RISKS = (0.1, 0.2, 0.3, 0.5, 0.7)
SETTINGS = leaks.SETTINGS | {"width": 64, "epochs": 4, "lr": 0.005, "memory": False}
CLIP_LENGTHS = [100] * 12 + [20] * 48  # the frames that are encoded of each scan
_CROP = 0.03
_BRIGHTNESS = 0.05
_NOISE = 0.3  # by which synthetic frames differ, where subjects differ by 1
_NEW_IMAGES = 1000


class Subject(NamedTuple):
    """One patient or scene, with its frames and the questions about them."""

    frames: NDArray  # [frames, 1, width]; a single image has one
    asked: list[tuple[str, str]]  # the questions about each frame, with their answers


# Called as `source(count, frames, random)`. It draws up to `count` different subjects, each with that many frames.
Source = Callable[[int, int, np.random.Generator], list[Subject]]


def frame_of(scan: Image.Image, random: np.random.Generator) -> Image.Image:
    """Return the scan with up to 3% cropped from each edge, and up to 5% brighter or darker."""
    left, top, right, bottom = random.uniform(0, _CROP, 4) * np.tile(scan.size, 2)
    cropped = scan.crop((round(left), round(top), round(scan.width - right), round(scan.height - bottom)))
    return ImageEnhance.Brightness(cropped).enhance(1 + random.uniform(-_BRIGHTNESS, _BRIGHTNESS))


def encode_frames(source: Path, out: Path) -> None:
    """Prepare, as `out`, synthetic frames of some training scans of VQA-Med. Each is named `SCAN-FRAME.jpg`."""
    random = np.random.default_rng(0)
    with (source / "traindf.csv").open() as file:
        scans = random.permutation(sorted({row["img_id"] for row in csv.DictReader(file)}))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = []
        for scan, length in zip(scans, CLIP_LENGTHS, strict=False):
            image = Image.open(source / "images" / f"{scan}.jpg").convert("RGB")
            for frame in range(length):
                frame_of(image, random).save(folder / f"{scan}-{frame}.jpg", quality=90)
                rows.append({"image": f"{scan}-{frame}.jpg", "question": "What is it?", "answer": scan})
        api.prepare(leaks.write_table(folder / "frames.csv", rows), images=folder, near_copies=False, out=out)


def synthetic_subjects(count: int, frames: int, random: np.random.Generator) -> list[Subject]:
    """Draw subjects of 64 numbers, on which an honest model errs about half the time."""
    return [
        Subject(centre + _NOISE * random.normal(size=(frames, *centre.shape)), [(leaks.QUESTION, f"class {answer}")])
        for centre, answer in zip(*leaks.toy_images(random, count), strict=True)
    ]


def real_subjects(scans: Path, frames: Path) -> Source:
    """Return a source of VQA-Med's training scans with their own questions. Each image is its mean region."""

    def mean_regions(store: FeatureStore) -> dict[str, NDArray]:
        read = zip(store.entries, store.read(range(len(store.entries))), strict=True)
        return {Path(entry.key).stem: features.mean(0, np.float32, keepdims=True) for entry, (features, _) in read}

    data = open_data(scans)
    asked = defaultdict(list)
    for question in data.split("train"):
        asked[Path(question.image).stem].append((question.text, question.answers[0]))
    clips = defaultdict(list)
    for name, features in mean_regions(open_data(frames).store).items():
        clips[name.rpartition("-")[0]].append(features)
    singles = {name: [features] for name, features in mean_regions(data.store).items() if name not in clips}

    def draw(count: int, length: int, random: np.random.Generator) -> list[Subject]:
        pool = singles if length == 1 else clips
        names = random.permutation([name for name in pool if name in asked and len(pool[name]) >= length])
        return [Subject(random.permutation(pool[name])[:length], asked[name]) for name in names[:count]]

    return draw


def prepare_subjects(subjects: list[Subject], out: Path, random: np.random.Generator) -> Path:
    """Prepare one table of all their frames, under names that say nothing of the subject."""
    features = out.with_name(f"{out.name}-features")
    features.mkdir()
    names = iter(random.permutation(sum(len(subject.frames) for subject in subjects)))
    rows = []
    for subject in subjects:
        for frame, name in zip(subject.frames, names, strict=False):
            np.save(features / f"p{name}", frame)
            rows += [{"image": f"p{name}", "question": text, "answer": answer} for text, answer in subject.asked]
    return api.prepare(leaks.write_table(out.with_suffix(".csv"), rows), features=features, out=out).path


def on_new_subjects(run: Path, subjects: list[Subject]) -> NDArray:
    """Return [2, RISKS]: whether the answers that pass err more than each risk, and the fraction that passes."""
    trained = Predictor(run, "cpu").trained
    store = FeatureStore.in_memory([Regions(str(n), subject.frames[0]) for n, subject in enumerate(subjects)], "new")
    questions = Questions.of(
        [
            Question(f"{n} {text}", str(n), text, (answer,))
            for n, subject in enumerate(subjects)
            for text, answer in subject.asked
        ]
    )
    outcomes = trained.predict(questions, store).outcomes(questions)
    passes = np.array([trained.guarantee(risk).passes(outcomes.risk_score) for risk in RISKS])
    return np.array([passes @ (1 - outcomes.score) > np.array(RISKS) * passes.sum(1), passes.mean(1)])


def one_draw(source: Source, frames: int, singles: int, seed: int, clips: int = 30) -> NDArray:
    """Return `on_new_subjects` [2, 2, RISKS] after training, and after `calibrate` on as many other subjects."""
    random = np.random.default_rng([seed, frames, singles])
    all_clips = source(2 * clips, frames, random)
    all_singles = source(2 * singles + _NEW_IMAGES, 1, random)
    new = all_singles[2 * singles :]
    with tempfile.TemporaryDirectory() as name, mock.patch.object(finishing, "write_report"):
        folder = Path(name)
        own = prepare_subjects(all_clips[::2] + all_singles[:singles], folder / "own", random)
        other = prepare_subjects(all_clips[1::2] + all_singles[singles : 2 * singles], folder / "other", random)
        api.train(own, folder / "trained", seed=seed, **SETTINGS)
        api.calibrate(folder / "trained", data=other, out=folder / "calibrated", device="cpu")
        return np.array([on_new_subjects(folder / run, new) for run in ("trained", "calibrated")])


def main() -> None:
    """Run the draws for each source and clip length, and write the table into the manual."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="VQA-Med 2019 as published")
    parser.add_argument("scans", type=Path, help="the same, prepared")
    parser.add_argument("frames", type=Path, help="where the encoded frames are kept; made if it is missing")
    parser.add_argument("--draws", type=int, default=10)
    options = parser.parse_args()
    if not options.frames.exists():
        encode_frames(options.source, options.frames)
    sources = {"synthetic": synthetic_subjects, "scans": real_subjects(options.scans, options.frames)}
    rows = []
    for label, source in sources.items():
        for frames, singles in itertools.product((5, 20, 100), (0, 150)):
            results = np.array([one_draw(source, frames, singles, seed) for seed in range(options.draws)])
            broken = results[:, :, 0].sum(0).max(1)
            coverage = results[:, :, 1, -1].mean(0)
            cells = [
                f"{count:.0f} of {options.draws}; {part:.0%}" for count, part in zip(broken, coverage, strict=True)
            ]
            rows.append([label, str(frames), str(singles), *cells])
            print(rows[-1], flush=True)
    header = ["Images", "Frames", "Single images", "After `train`", "After `calibrate`"]
    replace_block(DOCS / "benchmarks/confidence.md", "clips", table(header, rows))


if __name__ == "__main__":
    main()
