"""Fills the feature store of a new data folder, going on from where an interrupted attempt stopped.

The folder is first built as a draft, which is kept after a failure if it holds any features. The draft has a file that
records where each image's features came from. They are reused only if none of those origins has changed.
"""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.store import EMBEDDED_IMAGES, INDEX
from fastvqa.data.store_writer import JOURNAL, STORE_FILES, StoreWriter
from fastvqa.ingest.image_sources import ImageSource
from fastvqa.utils.files import read_json, remove, write_json

ORIGIN_FILE = "origin.json"  # {"encoder": the encoder's config, "images": each image's cache key}


def holds_features(draft: Path) -> bool:
    """Return whether the features of at least one image have been written to `draft`."""
    return any(path.exists() and path.stat().st_size > 0 for path in (draft / INDEX, draft / JOURNAL))


def extract_features(draft: Path, source: ImageSource, keys: list[str]) -> EncoderConfig:
    """Write the features of the images with these sorted `keys` to `draft`, and return the config of what made them."""
    _remove_embedded_images(draft, keep={key for key in keys if key in source.embedded_keys})
    config = source.plan(keys)
    origin = {"encoder": config.to_json(), "images": source.cache_keys(keys)}
    if not _can_resume(draft, origin):
        _remove_store(draft)
    write_json(draft / ORIGIN_FILE, origin)
    with StoreWriter(draft) as writer, tqdm(initial=len(writer.entries), total=len(keys), unit=" images") as progress:
        remaining = [key for key in keys if key not in writer.entries]
        for _ in source.write(remaining, writer):
            progress.update()
    return config


def remove_features(draft: Path) -> None:
    """Remove any features and embedded images that an earlier attempt left in `draft`."""
    _remove_embedded_images(draft, keep=set())
    _remove_store(draft)


def _can_resume(draft: Path, origin: dict[str, Any]) -> bool:
    """Return whether all the features in `draft` are still wanted, and came from the same encoder and files."""
    if not (draft / ORIGIN_FILE).exists():
        return False
    earlier = read_json(draft / ORIGIN_FILE)
    if earlier.get("encoder") != origin["encoder"]:
        return False
    with StoreWriter(draft) as writer:
        written = list(writer.entries)
    return all(earlier["images"].get(key) == origin["images"].get(key) for key in written)


def _remove_store(draft: Path) -> None:
    remove(*[draft / name for name in STORE_FILES], draft / "images.jsonl")  # the index in an earlier release's draft


def _remove_embedded_images(draft: Path, keep: set[str]) -> None:
    """Remove the saved embedded images whose keys are not in `keep`, such as those of skipped rows."""
    remove(*[path for path in draft.glob(f"{EMBEDDED_IMAGES}/*") if path.name not in keep])
