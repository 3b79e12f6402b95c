"""Writes and reads prepared data: the folder in which `fastvqa.prepare` keeps a data set.

The folder appears only when it is whole. Until then, the work is in `DATA.partial`, or in `DATA/.partial` if DATA was
an empty folder. It holds:

- `data.json`: the format, the splits with their checksums, the rule for question types, and the encoder.
- `NAME.split.safetensors` for each split: a column for each field of its questions, as its distinct values and a code
  for each row. `fastvqa.data.question_file` describes the tensors.
- `images.safetensors`: a column for each fact about the images, such as their names, sizes, paths and hashes.
  `FeatureStore.open(folder).entries`, from `fastvqa.data.store`, reads it.
- `features.f16` and `boxes.f32`: flat little-endian arrays [regions, width] and [regions, 4], in the order of the
  images, fit for `numpy.memmap`. Boxes are fractions of the image's sides.
- `means.f32`: the mean feature of each image that has more than one region.
- `pictures/`: the images that came inside the files of questions.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from fastvqa.data.answers import answer_tally
from fastvqa.data.dataset import GroupSearch, VQADataset
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.image_index import ImageIndex
from fastvqa.data.overlap import QuestionHashes
from fastvqa.data.question_file import write_questions
from fastvqa.data.questions import Questions
from fastvqa.data.store import INDEX, FeatureStore, ImageLoader
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import reading, write_json

FORMAT = 5
MANIFEST = "data.json"
SPLIT_SUFFIX = ".split.safetensors"


def write_folder(
    folder: Path,
    splits: dict[str, Questions],
    openings: list[str],
    encoder: EncoderConfig | None,
    near: bool,
    lookalikes: int = 0,
) -> dict[str, Questions]:
    """Write the questions and the manifest. The feature store, if there is one, must be in the folder already.

    Args:
        folder: Where to write.
        splits: The questions of each split, with their groups merged.
        openings: The opening words that give a question its type.
        encoder: What made the features, or None for data without images.
        near: Whether near-copies of an image were merged into one group.
        lookalikes: The `Grouping.lookalikes` of the search for them.

    Returns:
        The splits, with the derived columns that were computed for the files.
    """
    store = FeatureStore.open(folder) if encoder else None
    splits = {name: _with_derived_columns(questions, store) for name, questions in splits.items()}
    descriptions = {}
    for name, questions in splits.items():
        path = folder / (name + SPLIT_SUFFIX)
        write_questions(path, questions)
        descriptions[name] = {
            "file": path.name,
            "questions": len(questions),
            "answered": questions.is_labelled,
            "sha256": _sha256(path),
        }
    manifest = {
        "format": FORMAT,
        "splits": descriptions,
        "openings": openings,
        "near_copies": near,
        "tight_groups": True,
        "lookalikes": lookalikes,
        "encoder": encoder.to_json() if encoder else None,
        "images_file": INDEX,
        "images_sha256": _sha256(folder / INDEX) if encoder else None,
    }
    write_json(folder / MANIFEST, manifest)
    return splits


def _with_derived_columns(questions: Questions, store: FeatureStore | None) -> Questions:
    """Compute the columns that depend only on the data, so that no run needs to."""
    derived: dict[str, Any] = {"words": questions.words, "group_names": questions.group_names}
    answer_tally(questions, questions.any_official)  # which the questions then keep
    if store:
        hashes = QuestionHashes.of(questions, store)
        derived["image_hashes"] = hashes.pictures
        derived["question_hashes"] = hashes.questions
    return questions.replace(**derived)


def read_folder(
    folder: Path,
    manifest: dict[str, Any],
    fingerprint: str,
    image_loader: Callable[[EncoderConfig], ImageLoader],
    find_groups: GroupSearch,
    read_split: Callable[[Path, int], Questions],
    read_index: Callable[[Path], ImageIndex],
) -> VQADataset:
    """Verify the checksums of prepared data, and open it. A split's questions are read when they are first used.

    Most callers want `fastvqa.ingest.prepared.open_data`, which supplies all the arguments but the folder.

    Args:
        folder: The prepared data.
        manifest: The content of its `data.json`, upgraded to today's format.
        fingerprint: The hash by which runs recognise this data.
        image_loader: Returns the loader that decodes images as they were decoded for an encoder.
        find_groups: The search for related images, which older data did not have when it was prepared.
        read_split: Opens the file of a split, given its number of questions. It depends on the format.
        read_index: Opens the index of the images, which depends on the format too.

    Raises:
        InputError: If a file is missing or damaged.
    """

    @cache
    def load(name: str) -> Questions:
        split = manifest["splits"][name]
        return read_split(folder / split["file"], split["questions"])

    with reading(folder / MANIFEST):
        splits = manifest["splits"]
        for split in splits.values():
            _verify(folder / split["file"], split["sha256"])
        encoder = None
        store = None
        if manifest["encoder"]:
            encoder = EncoderConfig.from_json(manifest["encoder"])
            index_file = folder / manifest["images_file"]
            _verify(index_file, manifest["images_sha256"])
            store = FeatureStore.open(folder, image_loader(encoder), read_index(index_file))
        return VQADataset(
            name=folder.resolve().name,
            path=str(folder.resolve()),
            fingerprint=fingerprint,
            sizes={name: split["questions"] for name, split in splits.items()},
            answered=[name for name, split in splits.items() if split["answered"]],
            load=load,
            openings=manifest["openings"],
            store=store,
            encoder=encoder,
            near_copies=manifest["near_copies"],
            tight_groups=manifest["tight_groups"],
            lookalikes=manifest["lookalikes"],
            find_groups=find_groups,
        )


def _sha256(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _verify(path: Path, expected_sha256: str) -> None:
    if _sha256(path) != expected_sha256:
        raise InputError(f"{path} is damaged or was edited: its checksum is not that in {MANIFEST}")
