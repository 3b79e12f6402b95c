"""A cache of a frozen model's outputs, so that it runs once on each input and not once in every epoch.

Each model has one SQLite file, named by the hash of its weights and configuration. In it, an output's key is the hash
of the tokens and the image that went in. A change to any of these therefore finds no stale entry.

Everything in the cache can be computed again, so a file that is damaged or cannot be written never stops a run.
"""

import copy
import hashlib
import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.feature_readers import ResidentFeatures
from fastvqa.utils.console import warn
from fastvqa.utils.distributed import rank, world_size

_VERSION = 2  # raise it when a backbone's towers come to compute something else
_IGNORED_CONFIG_KEYS = {"_name_or_path", "transformers_version", "dtype", "architectures"}  # which change no output
_BATCH_SIZE = {"cpu": 16, "cuda": 64}
_LOCK_TIMEOUT = 120  # seconds for which another process may hold the file
_STORED_DTYPE = "<f4"


class Tower(NamedTuple):
    """A part of a pretrained model that gives one vector for each question.

    An input that it does not read is left out of the cache keys, so questions that differ only there share an output.
    """

    run: Callable[[Batch], Tensor]  # returns [B, D]; its `__name__` is part of the keys
    reads_words: bool = True
    reads_image: bool = True


class _InputHashes(NamedTuple):
    """The hashes of one question's inputs."""

    words: bytes
    image: bytes


class _OutputTable:
    """Outputs as bytes by key, in an SQLite file or, without a path, in memory.

    SQLite does not notice a flipped bit within a value. Each row therefore has a CRC-32 of its key and value, and a
    row that fails it counts as missing.
    """

    def __init__(self, path: Path | None) -> None:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        self._connection = sqlite3.connect(path or ":memory:", timeout=_LOCK_TIMEOUT)
        self._connection.execute("CREATE TABLE IF NOT EXISTS outputs (key BLOB PRIMARY KEY, value BLOB, crc32 INTEGER)")

    def read(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the values of those keys that are present and intact."""
        values = {}
        for key in keys:
            for value, crc32 in self._connection.execute("SELECT value, crc32 FROM outputs WHERE key = ?", (key,)):
                if isinstance(value, bytes) and zlib.crc32(key + value) == crc32:
                    values[key] = value
        return values

    def write(self, values: dict[bytes, bytes]) -> None:
        """Store the values and commit at once, so that an interrupted run loses nothing."""
        rows = [(key, value, zlib.crc32(key + value)) for key, value in values.items()]
        with self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        """Close the file."""
        self._connection.close()


def cache_folder() -> Path:
    """Return the cache's folder: `FASTVQA_CACHE` if that is set, or else `fastvqa` in the user's cache directory."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FASTVQA_CACHE") or user_cache / "fastvqa")


def model_digest(kind: str, weights: str, config: dict[str, Any]) -> str:
    """Return the hash that names a model's cache file.

    Args:
        kind: Identifies the code that runs the model.
        weights: The hash of its weights.
        config: Its transformers configuration.
    """
    description = json.dumps([_VERSION, kind, weights, _without_ignored_keys(config)], sort_keys=True, default=str)
    return hashlib.sha256(description.encode()).hexdigest()


def _without_ignored_keys(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): _without_ignored_keys(value) for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS}


def serve_outputs(towers: Sequence[Tower], collator: Collator, digest: str | None) -> Collator:
    """Return a copy of the collator whose batches hold the towers' outputs in the place of images.

    In its batches, each question has an image of its own, whose one region is the towers' outputs side by side.

    Args:
        towers: The parts of the frozen model.
        collator: Makes the batches that the towers read.
        digest: The model's `model_digest`. If it is None, nothing is read from the disk or written to it.
    """
    path = cache_folder() / f"{digest}.sqlite" if digest else None
    try:
        outputs = _all_outputs(towers, collator, path)
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
        warn(f"the frozen model's outputs cannot be cached in {path} ({error}), so they are computed without the cache")
        is_damaged = type(error) is sqlite3.DatabaseError  # a busy or read-only file raises a subclass
        if path and is_damaged:
            with suppress(OSError):
                path.unlink()  # so that the next run starts a new file
        outputs = _all_outputs(towers, collator, path=None)
    served = copy.copy(collator)
    served.image = np.arange(len(outputs))
    served.source = ResidentFeatures(outputs, served.image, np.ones_like(served.image))
    return served


@torch.no_grad()
def _all_outputs(towers: Sequence[Tower], collator: Collator, path: Path | None) -> Tensor:
    """Return the towers' outputs [N, 1, D] for all N questions of the collator."""
    count = len(collator.image)
    batches = collator.by_image(_BATCH_SIZE[collator.device.type])
    # Every process goes through all batches. Each starts at another place, and later finds the others' outputs.
    first = rank() * len(batches) // world_size()
    outputs = None  # allocated once the first batch has shown the width
    progress = tqdm(desc="frozen outputs", total=count, unit=" questions", delay=5, mininterval=2, disable=rank() > 0)
    with progress, closing(_OutputTable(path)) as table:
        for rows in batches[first:] + batches[:first]:
            batch = collator.batch(rows)
            hashes = _hash_inputs(batch)
            joined = np.concatenate([_read_or_compute(table, tower, batch, hashes) for tower in towers], 1)
            if outputs is None:
                outputs = np.empty((count, 1, joined.shape[1]), np.float32)
            outputs[rows, 0] = joined
            progress.update(len(rows))
    return torch.from_numpy(outputs).to(collator.device)


def _hash_inputs(batch: Batch) -> list[_InputHashes]:
    """Hash each question's tokens, and the very numbers that the model gets of its image. Padding is left out."""
    image_hashes = []
    for regions, boxes, count in zip(batch.regions.cpu(), batch.boxes.cpu(), batch.counts.tolist(), strict=True):
        if count:  # pixels have a count of 0
            regions = regions[:count]
        numbers = regions.contiguous().numpy()
        digest = hashlib.sha256(str(numbers.shape).encode() + boxes[:count].numpy().tobytes())
        digest.update(numbers)
        image_hashes.append(digest.digest())
    word_hashes = [hashlib.sha256(row[row > 0].tobytes()).digest() for row in batch.words.cpu().numpy()]
    pairs = zip(word_hashes, batch.image.tolist(), strict=True)
    return [_InputHashes(words, image_hashes[image]) for words, image in pairs]


def _cache_key(tower: Tower, hashes: _InputHashes) -> bytes:
    key = tower.run.__name__.encode()
    if tower.reads_words:
        key += hashes.words
    if tower.reads_image:
        key += hashes.image
    return key


def _read_or_compute(
    table: _OutputTable, tower: Tower, batch: Batch, hashes: Sequence[_InputHashes]
) -> NDArray[np.float32]:
    """Return the tower's outputs [B, D]. Only those that the table lacks are computed, and they are added to it."""
    keys = [_cache_key(tower, question) for question in hashes]
    row_of = {key: row for row, key in enumerate(keys)}  # one row of the batch for each distinct key
    values = table.read(row_of)
    missing = [key for key in row_of if key not in values]
    if missing:
        questions = _select_questions(batch, [row_of[key] for key in missing])
        computed = tower.run(questions).float().cpu().numpy().astype(_STORED_DTYPE)
        new_values = {key: output.tobytes() for key, output in zip(missing, computed, strict=True)}
        table.write(new_values)
        values |= new_values
    return np.stack([np.frombuffer(values[key], _STORED_DTYPE) for key in keys])


def _select_questions(batch: Batch, rows: list[int]) -> Batch:
    """Return a batch of these rows, with only the images that they ask about."""
    used_images, image = batch.image[rows].unique(return_inverse=True)
    return Batch(
        words=batch.words[rows],
        image=image,
        regions=batch.regions[used_images],
        boxes=batch.boxes[used_images],
        counts=batch.counts[used_images],
        group=batch.group[rows],
        target=batch.target[rows],
        score=batch.score[rows],
    )
