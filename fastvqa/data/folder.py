"""A data set as the engine sees it, and the folder in which `fastvqa.prepare` keeps one."""

import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fastvqa.data.images import picture_reader
from fastvqa.data.question import Question
from fastvqa.data.store import INDEX, FeatureStore
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_manifest, reading, write_json

FORMAT = 2  # format 1 lacks the last two fields of a question, and their defaults are what it meant
MANIFEST = "data.json"


@dataclass(frozen=True)
class VQADataset:
    name: str
    path: str | None  # None for the synthetic task
    fingerprint: str
    sizes: dict[str, int]  # questions in each split
    answered: list[str]  # the splits that have answers
    load: Callable[[str], list[Question]]
    openings: list[str]  # the rule for question types
    store: FeatureStore | None
    encoder: dict[str, str] | None  # what made the features: its kind, its name and, for a model, a hash of its weights

    def split(self, name: str) -> list[Question]:
        if name not in self.sizes:
            raise InputError(f"{self.name} has no split {name!r}; it has {', '.join(self.sizes)}")
        return self.load(name)

    def train_and_val(self, holdout: float) -> tuple[list[Question], list[Question]]:
        for name in ("train", "val"):
            if name in self.sizes and name not in self.answered:
                raise InputError(f"the {name} split of {self.name} has no answers")
        train = self.split("train")
        if "val" in self.sizes:
            return train, self.split("val")
        val, train = cut_by_image(train, holdout)
        if not train:
            raise InputError(f"{self.name} has no val split, and too few training images to hold some out")
        return train, val


def cut_by_image(questions: Sequence[Question], share: float, salt: str = "") -> tuple[list[Question], list[Question]]:
    """The questions of about `share` of the images, at least one, and the rest. No seed or order changes the cut."""

    def unit(question: Question) -> str:
        return question.cut_key or question.image or f"question {question.id}"

    units = sorted({unit(q) for q in questions}, key=lambda name: hashlib.sha256((salt + name).encode()).digest())
    first = set(units[: max(1, round(share * len(units)))])
    return [q for q in questions if unit(q) in first], [q for q in questions if unit(q) not in first]


def _digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _split_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.split.jsonl"


def write_folder(
    folder: Path, splits: dict[str, list[Question]], openings: list[str], encoder: dict[str, str] | None
) -> None:
    """Adds the questions and the manifest to a folder that already holds the store, if there is one."""
    for name, questions in splits.items():
        with _split_file(folder, name).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(question, ensure_ascii=False) + "\n" for question in questions)
    manifest = {
        "format": FORMAT,
        "splits": {
            name: {
                "questions": len(questions),
                "answered": bool(questions[0].answers),
                "sha256": _digest(_split_file(folder, name)),
            }
            for name, questions in splits.items()
        },
        "openings": openings,
        "encoder": encoder,
        "images_sha256": _digest(folder / INDEX) if encoder else None,
    }
    write_json(folder / MANIFEST, manifest)


def _question(row: list[Any]) -> Question:
    identifier, image, text, answers, kind, answer_type, consensus, official, named, *rest = row
    same = sys.intern  # most of these repeat thousands of times
    answers, consensus = tuple(map(same, answers)), consensus and same(consensus)
    return Question(
        identifier, same(image), text, answers, same(kind), same(answer_type), consensus, official, same(named), *rest
    )


def open_folder(folder: Path) -> VQADataset:
    manifest = read_manifest(folder / MANIFEST, "prepared data (see `python -m fastvqa.prepare`)", FORMAT)

    def verify(path: Path, digest: str) -> None:
        if _digest(path) != digest:
            raise InputError(f"{path} is damaged or was edited: its checksum is not that in {MANIFEST}")

    @cache
    def load(name: str) -> list[Question]:
        with _split_file(folder, name).open("rb") as lines:
            return [_question(json.loads(line)) for line in lines]

    with reading(folder / MANIFEST):
        splits, encoder = manifest["splits"], manifest["encoder"]
        for name, split in splits.items():
            verify(_split_file(folder, name), split["sha256"])
        if encoder:
            verify(folder / INDEX, manifest["images_sha256"])
        return VQADataset(
            name=folder.resolve().name,
            path=str(folder.resolve()),
            fingerprint=hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest(),
            sizes={name: split["questions"] for name, split in splits.items()},
            answered=[name for name, split in splits.items() if split["answered"]],
            load=load,
            openings=manifest["openings"],
            store=FeatureStore.open(folder, picture_reader(encoder)) if encoder else None,
            encoder=encoder,
        )
