"""Upgrades the stored descriptions of prepared data and of image encoders to today's format, in memory.

Besides `fastvqa.runs.migrations`, no other module asks which release wrote a file. Each field that older questions or
an older index of images lack has a default that says what its absence meant.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from fastvqa.data.image_index import Entry, ImageIndex
from fastvqa.data.question import Question
from fastvqa.data.question_file import read_questions
from fastvqa.data.questions import Questions
from fastvqa.utils.files import reading

# What the manifest of prepared data meant before it had these keys.
_EARLIER_DATA: dict[str, Any] = {
    "near_copies": None,
    "tight_groups": False,
    "lookalikes": 0,
    "images_file": "images.jsonl",
}
# How a pretrained encoder behaved before its config had these keys.
_EARLIER_ENCODER: dict[str, Any] = {
    "grid": "0",
    "precision": "fp32",  # new images were encoded in float32, whatever precision had made the stored features
    "preprocessing": {"resample": int(Resampling.BICUBIC)},
    "reduced_decoding": False,
    "revision": None,
    "tuned": None,
    "white": "power of two",
}


def upgrade_data_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest of prepared data, of any format, with every key of today's format."""
    splits = {name: {"file": f"{name}.split.jsonl"} | split for name, split in stored["splits"].items()}
    return _EARLIER_DATA | stored | {"splits": splits, "encoder": upgrade_encoder(stored["encoder"])}


def split_reader(stored: dict[str, Any]) -> Callable[[Path, int], Questions]:
    """Return the function that opens a split's file, for prepared data with this manifest."""
    return read_questions if stored["format"] >= 5 else _read_question_lines


def _read_question_lines(path: Path, length: int) -> Questions:
    """Read a split of formats 1 to 4, which has one question on each line, as a JSON list of its fields."""
    with path.open("rb") as lines:
        return Questions.of(Question(*map(_interned, json.loads(line))) for line in lines)


def read_index(path: Path) -> ImageIndex:
    """Open the index of a data set's images. That of formats 1 to 4 has a line of JSON for each image, and no means."""
    if path.suffix != ".jsonl":
        return ImageIndex.read(path)
    with reading(path), path.open("rb") as lines:
        return ImageIndex.of([Entry(**json.loads(line)) for line in lines])


def _interned(field: Any) -> Any:
    """Return a stored field with its strings interned, since most repeat thousands of times, and a list as a tuple."""
    if type(field) is list:
        return tuple(map(sys.intern, field))
    if type(field) is str:
        return sys.intern(field)
    return field


def upgrade_encoder(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return an encoder's stored config with every key of today's format.

    Only the config of a pretrained model has gained keys. None, which stands for data without images, stays None.
    """
    if stored and stored["kind"] == "model":
        return _EARLIER_ENCODER | stored
    return stored
