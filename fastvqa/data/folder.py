"""Writes and reads prepared data: the folder in which `fastvqa.prepare` keeps a data set.

The folder holds:

- `data.json`, the manifest, which describes the rest and has its checksums;
- `NAME.split.jsonl` for each split, with one `Question` on each line, as a JSON list of its fields;
- the files of the feature store (see `fastvqa.data.store`), unless the data has no images.
"""

import hashlib
import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from fastvqa.data.dataset import GroupSearch, VQADataset
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.question import Question
from fastvqa.data.store import INDEX, FeatureStore, ImageLoader
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import reading, write_json

FORMAT = 4
MANIFEST = "data.json"


def write_folder(
    folder: Path,
    splits: dict[str, list[Question]],
    openings: list[str],
    encoder: EncoderConfig | None,
    near: bool,
    lookalikes: int = 0,
) -> None:
    """Write the questions and the manifest. The feature store, if there is one, must be in the folder already.

    Args:
        folder: Where to write.
        splits: The questions of each split, with their groups merged.
        openings: The opening words that give a question its type.
        encoder: What made the features, or None for data without images.
        near: Whether near-copies of an image were merged into one group.
        lookalikes: The `Grouping.lookalikes` of the search for them.
    """
    to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
    descriptions = {}
    for name, questions in splits.items():
        path = _split_file(folder, name)
        with path.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(to_json(question) + "\n" for question in questions)
        descriptions[name] = {
            "questions": len(questions),
            "answered": bool(questions[0].answers),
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
        "images_sha256": _sha256(folder / INDEX) if encoder else None,
    }
    write_json(folder / MANIFEST, manifest)


def read_folder(
    folder: Path,
    manifest: dict[str, Any],
    fingerprint: str,
    image_loader: Callable[[EncoderConfig], ImageLoader],
    find_groups: GroupSearch,
) -> VQADataset:
    """Verify the checksums of prepared data, and open it. A split's questions are read when they are first used.

    Most callers want `fastvqa.ingest.prepared.open_data`, which supplies all the arguments but the folder.

    Args:
        folder: The prepared data.
        manifest: The content of its `data.json`, upgraded to today's format.
        fingerprint: The hash by which runs recognise this data.
        image_loader: Returns the loader that decodes images as they were decoded for an encoder.
        find_groups: The search for related images, which older data did not have when it was prepared.

    Raises:
        InputError: If a file is missing or damaged.
    """

    @cache
    def load(name: str) -> list[Question]:
        with _split_file(folder, name).open("rb") as lines:
            return [Question(*map(_interned, json.loads(line))) for line in lines]

    with reading(folder / MANIFEST):
        splits = manifest["splits"]
        for name, split in splits.items():
            _verify(_split_file(folder, name), split["sha256"])
        encoder = None
        store = None
        if manifest["encoder"]:
            encoder = EncoderConfig.from_json(manifest["encoder"])
            _verify(folder / INDEX, manifest["images_sha256"])
            store = FeatureStore.open(folder, image_loader(encoder))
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


def _split_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.split.jsonl"


def _sha256(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _verify(path: Path, expected_sha256: str) -> None:
    if _sha256(path) != expected_sha256:
        raise InputError(f"{path} is damaged or was edited: its checksum is not that in {MANIFEST}")


def _interned(field: Any) -> Any:
    """Return a question's stored field with its strings interned, and a list as a tuple.

    Most of the strings repeat thousands of times, and are then kept in memory only once.
    """
    if type(field) is list:
        return tuple(map(sys.intern, field))
    if type(field) is str:
        return sys.intern(field)
    return field
