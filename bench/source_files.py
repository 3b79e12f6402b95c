"""`python -m bench.source_files FOLDER`: writes a synthetic data set in the files that users bring to `prepare`.

The default sizes are those of VQA-CP v2, which has no val split. Train and test have images of their own.

    FOLDER/questions/      each split's questions and annotations, in VQA v2's two JSON files, or in one table
    FOLDER/features.h5     the region features, in float16
    FOLDER/index.json      each image's row in them
"""

import argparse
import csv
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.random import Generator

from .synthetic_questions import SyntheticQuestion, draw_questions

LATENT_WIDTH = 24  # the dimensions in which images mostly differ
IMAGES_PER_NEAR_COPY = 2000
_CHUNK_VALUES = 2**24  # of the features that are made at once
_QUESTION_FIELDS = ("image_id", "question", "question_id")

Record = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    """How large a data set is."""

    questions: int = 438_000  # in train
    test_questions: int = 214_000
    images: int = 122_000
    regions: int = 1
    width: int = 128

    def __post_init__(self) -> None:
        if not 0 < self.train_images < self.images <= self.questions + self.test_questions:
            raise ValueError("each split needs an image, and each image a question")

    @property
    def train_images(self) -> int:
        """The number of images in train, which has the same share of them as of the questions."""
        return self.images * self.questions // (self.questions + self.test_questions)

    def __str__(self) -> str:
        return (
            f"{self.questions:,} training and {self.test_questions:,} test questions "
            f"on {self.images:,} images of {self.regions} × {self.width:,}, all synthetic"
        )


def write_source(folder: Path, sizes: Sizes, file_format: str = "json") -> None:
    """Write the questions and the features. Each image gets at least one question."""
    questions_folder = folder / "questions"
    questions_folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    questions = draw_questions(sizes.questions + sizes.test_questions, random)
    splits = {
        "train": (sizes.questions, range(sizes.train_images)),
        "test": (sizes.test_questions, range(sizes.train_images, sizes.images)),
    }
    for split, (count, images) in splits.items():
        _WRITERS[file_format](questions_folder / split, _records(questions, count, images, random))

    write_features(folder / "features.h5", sizes)
    (folder / "index.json").write_text(json.dumps({image: image for image in range(sizes.images)}))


def prepare_arguments(folder: Path) -> list[str]:
    """Return the arguments with which `prepare` reads what `write_source` wrote."""
    return [str(folder / "questions"), "--features", str(folder / "features.h5"), str(folder / "index.json")]


def _records(questions: Iterator[SyntheticQuestion], count: int, images: range, random: Generator) -> Iterator[Record]:
    """Yield the next `count` questions with VQA v2's fields, image by image. Some images get many more than others."""
    interest = random.lognormal(size=len(images))
    counts = 1 + random.multinomial(count - len(images), interest / interest.sum())
    first_id = images.start * 1000
    for question_id, image in enumerate(np.repeat(images, counts).tolist(), first_id):
        question = next(questions)
        yield {
            "question_id": question_id,
            "image_id": image,
            "question": question.text,
            "question_type": question.question_type,
            "answer_type": question.answer_type,
            "multiple_choice_answer": max(question.answers, key=question.answers.count),
            "answers": [
                {"answer": answer, "answer_confidence": "yes", "answer_id": number}
                for number, answer in enumerate(question.answers, 1)
            ],
        }


def _write_json(stem: Path, records: Iterable[Record]) -> None:
    """Write STEM_questions.json and STEM_annotations.json, without holding all the annotations in memory."""
    asked: list[Record] = []
    with Path(f"{stem}_annotations.json").open("w") as file:
        file.write('{"info": {"description": "synthetic"}, "annotations": [')
        for record in records:
            if asked:
                file.write(", ")
            asked.append({field: record[field] for field in _QUESTION_FIELDS})
            del record["question"]
            file.write(json.dumps(record))
        file.write("]}")
    Path(f"{stem}_questions.json").write_text(json.dumps({"info": {"description": "synthetic"}, "questions": asked}))


def _write_parquet(stem: Path, records: Iterable[Record]) -> None:
    """Write STEM.parquet, with the annotators' records as a list of structs."""
    pq.write_table(pa.Table.from_pylist(list(records)), f"{stem}.parquet")


def _write_csv(stem: Path, records: Iterable[Record]) -> None:
    """Write STEM.csv, with a question's answers as a JSON list in one cell."""
    with Path(f"{stem}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        for number, record in enumerate(records):
            if number == 0:
                writer.writerow(record.keys())
            record["answers"] = json.dumps([annotator["answer"] for annotator in record["answers"]])
            writer.writerow(record.values())


_WRITERS = {"json": _write_json, "parquet": _write_parquet, "csv": _write_csv}


def write_features(path: Path, sizes: Sizes) -> None:
    """Write features that lie near a subspace, as real ones do, with a few near-copies of earlier images among them."""
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(sizes.images, LATENT_WIDTH, generator=generator)
    basis = torch.randn(LATENT_WIDTH, sizes.width, generator=generator) / LATENT_WIDTH**0.5
    means = (0.3 * torch.randn(sizes.images, sizes.width, generator=generator)).addmm_(latent, basis)
    for copy in range(IMAGES_PER_NEAR_COPY - 1, sizes.images, IMAGES_PER_NEAR_COPY):
        means[copy] = means[copy // 3] + 0.01 * torch.randn(sizes.width, generator=generator)

    # All images share how their regions differ from their mean, since fresh noise for each would take minutes.
    deviations = torch.randn(sizes.regions, sizes.width, generator=generator)
    deviations -= deviations.mean(0)
    chunk = max(_CHUNK_VALUES // deviations.numel(), 1)
    with h5py.File(path, "w") as file:
        features = file.create_dataset("image_features", (sizes.images, *deviations.shape), np.float16)
        for start in range(0, sizes.images, chunk):
            regions = means[start : start + chunk, None] + deviations
            features[start : start + chunk] = regions.relu_().half().numpy()


def add_flags(parser: argparse.ArgumentParser, defaults: Sizes) -> None:
    """Add the flags that choose the sizes and the format."""
    parser.add_argument("--questions", type=int, default=defaults.questions, help="in train")
    parser.add_argument("--test-questions", type=int, default=defaults.test_questions)
    parser.add_argument("--images", type=int, default=defaults.images, help="of both splits together")
    parser.add_argument("--regions", type=int, default=defaults.regions, help="of each image")
    parser.add_argument("--width", type=int, default=defaults.width, help="of each region's features")
    parser.add_argument("--format", choices=_WRITERS, default="json", help="of the questions")


def sizes_from(options: argparse.Namespace) -> Sizes:
    """Return the sizes that the flags of `add_flags` give."""
    return Sizes(options.questions, options.test_questions, options.images, options.regions, options.width)


def main() -> None:
    """Write the files, and print the command that prepares them."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    add_flags(parser, Sizes())
    options = parser.parse_args()
    write_source(options.folder, sizes_from(options), options.format)
    print("python -m fastvqa.prepare", *prepare_arguments(options.folder), "--out DATA")


if __name__ == "__main__":
    main()
