"""A data set as the engine sees it, and the folder in which `fastvqa.prepare` keeps one."""

import hashlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from fastvqa.data.hashes import group_of, split_by_group
from fastvqa.data.question import Question
from fastvqa.data.store import INDEX, FeatureStore
from fastvqa.reliability.leakage.grouping import Clusters, find_groups
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import reading, write_json
from fastvqa.vision.images import image_loader

FORMAT = 4
MANIFEST = "data.json"
UNNAMED_FEATURES = "imported features"  # the encoder's name where the user gave none
MIN_VAL_QUESTIONS = 50  # questions about new pictures, to fit a confidence


class SplitRule(IntEnum):
    """How a run divides data into train and val. A stored run keeps its rule, so that its val never changes."""

    AS_STORED = 0  # by the clusters that the questions name
    NEAR_COPIES = 1  # by those, and by copies and near-copies where the data names none
    TIGHT_GROUPS = 2  # by all clusters; a val about trained pictures is made up from train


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
    encoder: dict[str, Any] | None  # what made the features: its kind, its name and, for a model, a hash of its weights
    # Whether near-copies are among the clusters that the questions name. None if they do not name them all.
    near_copies: bool | None = False
    tight_groups: bool = True  # whether those near-copies include the tight groups
    lookalikes: int = 0  # as `Clusters` counted them

    @cached_property
    def clusters(self) -> Clusters:
        """What is still to be joined."""
        if self.near_copies is None or (self.near_copies and not self.tight_groups):
            return find_groups(self._all_questions(), self.store)
        return Clusters({}, self.near_copies, lookalikes=self.lookalikes)

    def _all_questions(self) -> list[Question]:
        return [question for name in self.sizes for question in self.load(name)]

    def _clusters_under(self, rule: int) -> Clusters:
        if rule == SplitRule.TIGHT_GROUPS:
            return self.clusters
        if rule == SplitRule.NEAR_COPIES and self.near_copies is None:
            return find_groups(self._all_questions(), self.store, tight=False)
        return Clusters({})

    def split(self, name: str) -> list[Question]:
        if name not in self.sizes:
            raise InputError(f"{self.name} has no split {name!r}; it has {', '.join(self.sizes)}")
        return self.load(name)

    def train_and_val(
        self, holdout: float, rule: int = SplitRule.TIGHT_GROUPS
    ) -> tuple[list[Question], list[Question]]:
        """Return the questions to train on, and those to calibrate on.

        The fraction `holdout` of train's clusters goes to val if there is none, or if train overlaps nearly all of it.
        """
        clusters = self._clusters_under(rule)
        for name in ("train", "val"):
            if name in self.sizes and name not in self.answered:
                raise InputError(f"the {name} split of {self.name} has no answers")
        train = clusters.apply(self.split("train"))
        if "val" in self.sizes:
            val = clusters.apply(self.split("val"))
            if rule < SplitRule.TIGHT_GROUPS or not _is_mostly_trained(val, train):
                return train, val
            held_out, rest = split_by_group(train, holdout)
            # Where each cluster has answers of its own, holding some out would lose those and calibrate nothing.
            return (rest, val + held_out) if _share_an_answer(held_out, rest) else (train, val)
        val, train = split_by_group(train, holdout)
        if not train:
            raise InputError(
                f"{self.name} has no val split, and too few training images to hold some out: its questions are all "
                "about one picture, or about copies of it, or of one group"
            )
        return train, val


def _is_mostly_trained(val: list[Question], train: list[Question]) -> bool:
    """Whether train's clusters take most of val, and leave too little of it to fit a confidence."""
    trained = {group_of(question) for question in train if question.image or question.cluster}
    new = sum(group_of(question) not in trained for question in val)
    return new < min(MIN_VAL_QUESTIONS, len(val) / 2)


def _share_an_answer(some: list[Question], others: list[Question]) -> bool:
    answers = {answer for question in some for answer in question.answers}
    return any(not answers.isdisjoint(question.answers) for question in others)


def _digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _split_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.split.jsonl"


def write_folder(
    folder: Path,
    splits: dict[str, list[Question]],
    openings: list[str],
    encoder: dict[str, Any] | None,
    near: bool,
    lookalikes: int = 0,
) -> None:
    """Adds the questions and the manifest to a folder that already holds the store, if there is one."""
    encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
    for name, questions in splits.items():
        with _split_file(folder, name).open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(encode(question) + "\n" for question in questions)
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
        "near_copies": near,
        "tight_groups": True,
        "lookalikes": lookalikes,
        "encoder": encoder,
        "images_sha256": _digest(folder / INDEX) if encoder else None,
    }
    write_json(folder / MANIFEST, manifest)


def _interned(cell: Any) -> Any:
    """Most of the texts repeat thousands of times, and so are kept once."""
    if type(cell) is list:
        return tuple(map(sys.intern, cell))
    return sys.intern(cell) if type(cell) is str else cell


def read_folder(folder: Path, manifest: dict[str, Any], fingerprint: str) -> VQADataset:
    def verify(path: Path, digest: str) -> None:
        if _digest(path) != digest:
            raise InputError(f"{path} is damaged or was edited: its checksum is not that in {MANIFEST}")

    @cache
    def load(name: str) -> list[Question]:
        with _split_file(folder, name).open("rb") as lines:
            return [Question(*map(_interned, json.loads(line))) for line in lines]

    with reading(folder / MANIFEST):
        splits, encoder = manifest["splits"], manifest["encoder"]
        for name, split in splits.items():
            verify(_split_file(folder, name), split["sha256"])
        if encoder:
            verify(folder / INDEX, manifest["images_sha256"])
        return VQADataset(
            name=folder.resolve().name,
            path=str(folder.resolve()),
            fingerprint=fingerprint,
            sizes={name: split["questions"] for name, split in splits.items()},
            answered=[name for name, split in splits.items() if split["answered"]],
            load=load,
            openings=manifest["openings"],
            store=FeatureStore.open(folder, image_loader(encoder)) if encoder else None,
            encoder=encoder,
            near_copies=manifest["near_copies"],
            tight_groups=manifest["tight_groups"],
            lookalikes=manifest["lookalikes"],
        )
