"""`python -m bench.whole_run`: a paper-size training run from its start to its report, timed by phase.

The data is synthetic, with the sizes of VQA-CP v2's training split and ten answers to a question.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.folder import write_folder
from fastvqa.data.question import Question
from fastvqa.data.regions import Regions, to_stored_arrays
from fastvqa.data.store_writer import StoreWriter
from fastvqa.utils.files import write_json

from . import paper_size

VAL = 10_000  # questions, and as many for test
DISTINCT = 64  # images, of which the others are copies


def write_data(folder: Path, questions: int, images: int) -> None:
    """Write prepared data with `questions` training questions, and a val and a test split beside them."""
    random, texts = np.random.RandomState(0), paper_size.synthetic_texts()
    held_out = min(VAL, questions // 10)
    # Val and test share images that train lacks, since calibration leaves out copies of trained ones.
    trained = images * questions // (questions + 2 * held_out)
    features = random.rand(min(trained, DISTINCT), paper_size.REGIONS, paper_size.WIDTH)
    originals = [Regions(str(image), regions) for image, regions in enumerate(features)]
    arrays = [to_stored_arrays(original, "synthetic features", None) for original in originals]
    with StoreWriter(folder) as store:
        for original in originals:
            store.add(original, "synthetic features")
        for image in range(DISTINCT, trained):  # checking each copy again would take longer than writing it
            store.append(store.entries[str(image % DISTINCT)]._replace(key=str(image)), *arrays[image % DISTINCT])
        for image in range(trained, images):
            regions = arrays[image % len(arrays)][0].copy()
            regions[0] = random.rand(paper_size.WIDTH)
            store.add(Regions(str(image), regions), "synthetic features")

    def question(number: int) -> Question:
        usual, other = str(number % paper_size.CLASSES), str(number * 7 % paper_size.CLASSES)
        answers, kind = (usual,) * 7 + (other,) * 3, str(number % paper_size.TYPES)
        image = number % trained if number < questions else trained + number % (images - trained)
        return Question(number, str(image), texts[number % len(texts)], answers, kind, "other", usual, True)

    ends = {"train": questions, "val": questions + held_out, "test": questions + 2 * held_out}
    starts = [0, *ends.values()]
    splits = {
        name: list(map(question, range(start, end))) for start, (name, end) in zip(starts, ends.items(), strict=False)
    }
    write_folder(folder, splits, [], EncoderConfig("synthetic", "synthetic"), near=False)


def timed_run(run: Path, flags: list[str]) -> dict[str, float]:
    """Train, and return the seconds of each phase, judged by when the run prints its lines and writes its files."""
    start, command = time.time(), [sys.executable, "-m", "fastvqa.train", "--out", str(run), *flags]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in filter(str.strip, process.stderr or ()):
            lines.append((time.time(), line))
            print(f"{time.time() - start:6.1f} s  {line.rstrip()}", file=sys.stderr, flush=True)
    if process.returncode:
        sys.exit(f"fastvqa.train ended with exit code {process.returncode}")
    read, ready, trained = (
        max(when for when, line in lines if words in line)
        for words in ("training questions,", "; back end", " samples")
    )
    fitted = (run / "model.safetensors").stat().st_mtime
    stepping = json.loads((run / "metrics.json").read_text())["train_seconds"]
    return {
        "starting and reading questions": read - start,
        "loading features, building and checking the step": ready - read,
        "epochs": stepping,
        "val accuracy and checkpoints": trained - ready - stepping,
        "fitting on val": fitted - trained,
        "scoring and report": time.time() - fitted,
    }


def main() -> None:
    """Write the data, time a run on it, and print the phases."""
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to fastvqa.train.", allow_abbrev=False)
    parser.add_argument("--questions", type=int, default=438_000)
    parser.add_argument("--images", type=int, default=121_000, help="each takes 147 kB of the temporary folder")
    parser.add_argument("--results", type=Path, help="save the phases to this JSON file")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "synthetic")
        data.mkdir()
        write_data(data, options.questions, options.images)
        run = Path(name, "run")
        phases = timed_run(run, ["--preset", "paper", "--data", str(data), *flags])
        metrics = json.loads((run / "metrics.json").read_text())
    size = f"{options.questions:,} synthetic questions on {options.images:,} images"
    step = "back end {backend}, {precision}, {step} step, {steps:,} steps".format(**metrics)
    if options.results:
        write_json(options.results, {"whole_run": {"description": f"{size}; {step}", "seconds": phases}})
    print(f"whole run, {size}: {sum(phases.values()):.1f} s")
    print(step)
    print("; ".join(f"{phase} {seconds:.1f} s" for phase, seconds in phases.items()))


if __name__ == "__main__":
    main()
