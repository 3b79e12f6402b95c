"""A frozen model's outputs, computed once and kept on disk under the hashes of its weights and of its inputs."""

import copy
import hashlib
import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Sequence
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
from fastvqa.utils.console import log
from fastvqa.utils.distributed import rank, world_size

_VERSION = 2  # raise it when a backbone's towers come to compute something else
_INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "architectures"}  # keys of a configuration
_BATCH_SIZE = {"cpu": 16, "cuda": 64}
_WAIT = 120  # seconds for which another process may hold the file


class Tower(NamedTuple):
    """A part of a pretrained model. What it does not read is left out of its outputs' keys."""

    run: Callable[[Batch], Tensor]  # [B, D]
    reads_words: bool = True
    reads_image: bool = True


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FASTVQA_CACHE") or caches / "fastvqa")


def _essential(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): _essential(value) for key, value in config.items() if key not in _INCIDENTAL}


def model_digest(kind: str, weights: str, config: dict[str, Any]) -> str:
    description = json.dumps([_VERSION, kind, weights, _essential(config)], sort_keys=True, default=str)
    return hashlib.sha256(description.encode()).hexdigest()


def _connect(path: Path | None) -> sqlite3.Connection:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    table = sqlite3.connect(path or ":memory:", _WAIT)
    table.execute("CREATE TABLE IF NOT EXISTS outputs (key BLOB PRIMARY KEY, value BLOB, crc32 INTEGER)")
    return table


def _input_digests(batch: Batch) -> list[tuple[bytes, bytes]]:
    """Of each question's tokens, and of the very numbers that the model gets of its image."""
    images = []
    for regions, boxes, count in zip(batch.regions.cpu(), batch.boxes.cpu(), batch.counts.tolist(), strict=True):
        numbers = (regions[:count] if count else regions).contiguous().numpy()  # pixels have no count
        digest = hashlib.sha256(str(numbers.shape).encode() + boxes[:count].numpy().tobytes())
        digest.update(numbers)
        images.append(digest.digest())
    words = [hashlib.sha256(row[row > 0].tobytes()).digest() for row in batch.words.cpu().numpy()]
    return [(text, images[image]) for text, image in zip(words, batch.image.tolist(), strict=True)]


def _select(batch: Batch, rows: list[int]) -> Batch:
    used, image = batch.image[rows].unique(return_inverse=True)
    questions = {name: getattr(batch, name)[rows] for name in ("words", "group", "target", "score")}
    images = {name: getattr(batch, name)[used] for name in ("regions", "boxes", "counts")}
    return batch._replace(image=image, **questions, **images)


def _look_up(
    table: sqlite3.Connection, tower: Tower, inputs: list[tuple[bytes, bytes]], batch: Batch
) -> NDArray[np.float32]:
    """The tower's outputs [B, D], of which only those that the table lacks, or holds damaged, are computed."""
    name = tower.run.__name__.encode()
    keys = [name + words * tower.reads_words + image * tower.reads_image for words, image in inputs]
    rows = {key: row for row, key in enumerate(keys)}
    values = {}
    for key in rows:
        for value, crc32 in table.execute("SELECT value, crc32 FROM outputs WHERE key = ?", (key,)):
            if isinstance(value, bytes) and zlib.crc32(key + value) == crc32:
                values[key] = value
    if missing := [key for key in rows if key not in values]:
        computed = tower.run(_select(batch, [rows[key] for key in missing])).float().cpu().numpy()
        values |= {key: output.astype("<f4").tobytes() for key, output in zip(missing, computed, strict=True)}
        with table:  # each batch is kept at once, so an interrupted run loses nothing
            new = [(key, values[key], zlib.crc32(key + values[key])) for key in missing]
            table.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", new)
    return np.stack([np.frombuffer(values[key], "<f4") for key in keys])


@torch.no_grad()
def _outputs(towers: Sequence[Tower], collator: Collator, path: Path | None) -> Tensor:
    batches, count, outputs = collator.by_image(_BATCH_SIZE[collator.device.type]), len(collator.image), None
    first = rank() * len(batches) // world_size()  # processes start apart, and then find each other's outputs
    bar = tqdm(desc="frozen outputs", total=count, unit=" questions", delay=5, mininterval=2, disable=rank() > 0)
    with bar, closing(_connect(path)) as table:
        for rows in batches[first:] + batches[:first]:
            batch = collator.batch(rows)
            inputs = _input_digests(batch)
            joined = np.concatenate([_look_up(table, tower, inputs, batch) for tower in towers], 1)
            outputs = np.empty((count, 1, joined.shape[1]), np.float32) if outputs is None else outputs
            outputs[rows, 0] = joined
            bar.update(len(rows))
    return torch.from_numpy(outputs).to(collator.device)


def serve_outputs(towers: Sequence[Tower], collator: Collator, digest: str | None) -> Collator:
    """A collator in which each question has an image of its own, whose one region is the towers' outputs side by side.

    Without the model's `digest`, nothing is read from the disk or written to it.
    """
    path = cache_folder() / f"{digest}.sqlite" if digest else None
    try:
        outputs = _outputs(towers, collator, path)
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
        log(f"the frozen model's outputs cannot be kept in {path} ({error}), and are computed afresh")
        if path and type(error) is sqlite3.DatabaseError:  # damaged, and not merely busy or read-only
            with suppress(OSError):
                path.unlink()
        outputs = _outputs(towers, collator, None)
    served = copy.copy(collator)
    served.image = np.arange(len(outputs))
    served.source = ResidentFeatures(outputs, served.image, np.ones_like(served.image))
    return served
