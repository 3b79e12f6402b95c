"""`python -m bench.scale IMAGES...`: the time and peak memory of `prepare` and `train` on synthetic data of each size.

The data has VQA v2's layout: a bottom-up TSV of 36 × 2048 features, and 5 questions with 10 answers for each image.
"""

import argparse
import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def write_questions(folder: Path, images: int) -> None:
    """Write five questions for each image, with ten answers each, in VQA v2's two JSON files."""
    random = np.random.RandomState(0)
    ids = range(5 * images)

    def text() -> str:
        return " ".join(f"w{word % 8000}" for word in random.zipf(1.3, 3 + random.poisson(3.2)))

    def annotation(number: int) -> str:
        answers = [f"a{answer % 3000}" for answer in random.zipf(1.4, 2)[random.randint(2, size=10)]]
        crowd = [{"answer": answer, "answer_confidence": "yes", "answer_id": i} for i, answer in enumerate(answers)]
        return json.dumps({"question_id": number, "image_id": number // 5, "answers": crowd, "answer_type": "other"})

    asked = [{"question_id": number, "image_id": number // 5, "question": text()} for number in ids]
    (folder / "train_questions.json").write_text(json.dumps({"questions": asked}))
    with (folder / "train_annotations.json").open("w") as file:
        file.writelines(("," if number else '{"annotations": [') + annotation(number) for number in ids)
        file.write("]}")


def write_table(folder: Path, images: int) -> None:
    """Write five questions for each image, with one answer each, as questions.csv."""
    random = np.random.RandomState(0)
    words = random.zipf(1.3, (5 * images, 6)) % 8000
    answers = random.zipf(1.4, 5 * images) % 3000
    with (folder / "questions.csv").open("w") as file:
        file.write("question_id,image,question,answer\n")
        for number, (row, answer) in enumerate(zip(words, answers, strict=True)):
            file.write(f"{number},{number // 5},{' '.join(f'w{word}' for word in row.tolist())}?,a{answer}\n")


def write_features(path: Path, images: int) -> None:
    """Write random boxes and features as a bottom-up TSV file."""
    random = np.random.default_rng(0)

    def values(width: int) -> bytes:
        return base64.b64encode(random.random((36, width), np.float32).tobytes())

    with path.open("wb") as file:
        file.writelines(b"%d\t640\t480\t36\t%s\t%s\n" % (image, values(4), values(2048)) for image in range(images))


def report(label: str, *arguments: object) -> None:
    """Run `python -m ARGUMENTS`, and print its wall time, CPU time and peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    seconds = f"{time.perf_counter() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU"
    print(f"{label}: {seconds}, {usage.ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)


def main() -> None:
    """Write data of each size, and measure the commands on it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+", metavar="IMAGES")
    parser.add_argument("--no-images", action="store_true", help="questions alone, which reaches VQA v2's size quickly")
    parser.add_argument("--csv", action="store_true", help="one table with one answer to a question, and no splits")
    parser.add_argument("--train", nargs=argparse.REMAINDER, help="also train for an epoch, with these flags")
    options = parser.parse_args()
    for images in options.sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if options.csv:
                write_table(folder, images)
            else:
                write_questions(folder, images)
            if not options.no_images:
                write_features(folder / "features", images)
            source = ["--no-images"] if options.no_images else ["--features", folder / "features"]
            report(f"prepare, {images:,} images", "fastvqa.prepare", folder, *source, "--out", folder / "data")
            if options.train is not None:
                flags = "--data", folder / "data", "--out", folder / "run", "--epochs", 1, *options.train
                report(f"train, {images:,} images", "fastvqa.train", *flags)


if __name__ == "__main__":
    main()
