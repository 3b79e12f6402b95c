"""Builds a data folder. It appears whole or not at all, and feature extraction goes on where it was stopped."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.folder import MANIFEST, write_folder
from fastvqa.data.groups import split_by_group
from fastvqa.data.question_types import with_types
from fastvqa.data.store import BOXES, EMBEDDED_IMAGES, FEATURES, INDEX, FeatureStore
from fastvqa.data.store_writer import StoreWriter
from fastvqa.engine.device import choose_device
from fastvqa.ingest.image_keys import match_images, rows_about, with_image_keys
from fastvqa.ingest.image_sources import (
    EncoderChoice,
    ExtendedFeatures,
    ImageFiles,
    ImageSource,
    ImportedFeatures,
    PreparedFeatures,
)
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import skip_or_refuse
from fastvqa.ingest.split_names import check_split_name, in_split_order, normalise_split_name
from fastvqa.ingest.splits import Splits, read_splits
from fastvqa.ingest.summary import Summary, summarise
from fastvqa.reliability.leakage.grouping import describe_groups, find_groups
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, remove, write_json
from fastvqa.utils.outputs import atomic_directory

StrPath = str | PathLike[str]
_ORIGIN = "origin.json"


def prepare(
    source: StrPath | None = None,
    *,
    out: StrPath,
    split: Mapping[str, StrPath | Sequence[StrPath]] | None = None,
    val_from: str | None = None,
    images: StrPath | None = None,
    features: StrPath | Sequence[StrPath] | None = None,
    no_images: bool = False,
    encoder: StrPath | None = None,
    grid: int | None = None,
    precision: str = "auto",
    features_name: str | None = None,
    near_copies: bool = True,
    device: str | None = None,
    **reading: Any,
) -> Summary:
    """`python -m fastvqa.prepare`, with its flags as keywords. The result also serves as the path of the folder."""
    options = ReadOptions(**reading)
    named, feature_paths = _named_splits(split or {}), as_paths(features)
    encodes = images is not None or not (feature_paths or no_images)
    if source is None and not named:
        raise InputError("give a SOURCE folder or file, or --split NAME FILE")
    if no_images and (images is not None or feature_paths):
        raise InputError("--no-images cannot go with --images or --features")
    is_prepared = any((path / MANIFEST).is_file() for path in feature_paths)
    if images is not None and feature_paths and not is_prepared:
        raise InputError(f"beside --images, --features takes prepared data, and {feature_paths[0]} has no {MANIFEST}")
    if ((encoder or grid is not None or precision != "auto") and not encodes) or (features_name and not feature_paths):
        raise InputError("--encoder, --grid and --precision go with --images, and --features-name with --features")
    with _garbage_collector_paused() as resume_collector, _draft(Path(out)) as draft, ExitStack() as stack:
        image_source = feature_source(feature_paths, features_name, stack) if is_prepared else None
        may_extend = image_source is not None and image_source.is_extensible
        pictures = draft / EMBEDDED_IMAGES if encodes or may_extend else None
        splits, notes, columns = read_splits(None if source is None else Path(source), named, options, pictures)
        embedded = {
            q.image: draft / EMBEDDED_IMAGES / q.image for rows in splits.values() for q in rows if q.named_image
        }
        if not no_images:  # reading pictures does leave garbage
            resume_collector()
        folder = None if images is None else Path(images)
        choice = EncoderChoice(None if encoder is None else fspath(encoder), grid, precision)
        if isinstance(image_source, PreparedFeatures):
            if folder or (may_extend and embedded.keys() - image_source.keys):
                image_source = ExtendedFeatures(image_source, folder, embedded, choose_device(device), choice)
        elif feature_paths:
            image_source = feature_source(feature_paths, features_name, stack)
        elif encodes and not (folder or embedded):
            raise InputError("the questions' files hold no pictures, so give --images, --features or --no-images")
        elif encodes:
            image_source = ImageFiles(folder, embedded, choose_device(device), choice)
        matches = None
        if image_source:
            matches, _, matching_notes = match_images(splits, image_source, columns, options.skip_bad_rows)
            notes += matching_notes
        splits = with_image_keys(splits, matches)
        if val_from and ("val" in splits or val_from not in splits):
            raise InputError(
                f"--val-from needs a split {val_from!r} and no val, and the splits are {', '.join(splits)}"
            )
        if val_from and not splits[val_from][0].answers:
            raise InputError(f"--val-from {val_from} needs answers, and that split has none")
        keys = {q.image for questions in splits.values() for q in questions} if image_source else set()
        identity = _extract(draft, image_source, sorted(keys))
        notes += image_source.notes if image_source else []
        if image_source and image_source.unreadable:
            splits, skipped = _without_unreadable(splits, image_source.unreadable, options.skip_bad_rows)
            remove(*(embedded[key] for key in image_source.unreadable if key in embedded))
            notes += skipped
        store = FeatureStore.open(draft) if image_source else None
        everything = [q for questions in splits.values() for q in questions]
        if store and "group" not in options.chosen_columns and any(entry.group for entry in store.entries):
            splits = _with_patients(splits, store)
            everything += [q for questions in splits.values() for q in questions]  # a column's groups still join
        clusters = find_groups(everything, store, near_copies)
        splits = {name: clusters.apply(questions) for name, questions in splits.items()}
        if val_from:
            splits = _with_val(splits, val_from)
            notes.append(f"val: half the images of {val_from}")
        splits, openings = with_types(splits)
        write_folder(draft, splits, openings, identity, clusters.near, clusters.lookalikes)
        return summarise(Path(out), splits, store, identity, notes, describe_groups(clusters, splits))


def as_paths(paths: StrPath | Sequence[StrPath] | None) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths or ()]


def _named_splits(split: Mapping[str, StrPath | Sequence[StrPath]]) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {}
    for text, files in split.items():
        # `dev` may stand beside a val of the user's own, so only val's own spellings are changed here.
        name = "val" if text.lower() != "dev" and normalise_split_name(text) == "val" else text.lower()
        check_split_name(name)
        if name in named or not as_paths(files):
            raise InputError(f"--split {name} takes at least one file, and may be given once")
        named[name] = as_paths(files)
    return named


def feature_source(paths: list[Path], name: str | None, stack: ExitStack) -> ImageSource:
    if not any((path / MANIFEST).is_file() for path in paths):
        return ImportedFeatures(paths, name, stack)
    if len(paths) > 1 or name:
        raise InputError("--features takes prepared data alone, and with the name that its features already have")
    return PreparedFeatures(paths[0])


def _without_unreadable(splits: Splits, causes: dict[str, str], skip: bool) -> tuple[Splits, list[str]]:
    """Also returns the note that counts their rows."""
    kept = {name: [q for q in questions if q.image not in causes] for name, questions in splits.items()}
    return kept, skip_or_refuse(rows_about(splits, causes), skip, any_left=all(kept.values()))


def _with_patients(splits: Splits, store: FeatureStore) -> Splits:
    """The patient that a DICOM file names is the group of its questions."""
    patients = {entry.key: entry.group for entry in store.entries}
    return {name: [q._replace(group=patients[q.image] or q.group) for q in splits[name]] for name in splits}


def _with_val(splits: Splits, name: str) -> Splits:
    val, rest = split_by_group(splits[name], 0.5)
    if not rest:
        raise InputError(f"--val-from {name} needs at least two unrelated images there")
    return in_split_order(splits | {"val": val, name: rest})


def _holds_features(draft: Path) -> bool:
    return (draft / INDEX).exists() and (draft / INDEX).stat().st_size > 0


@contextmanager
def _garbage_collector_paused() -> Iterator[Callable[[], None]]:
    """Python's garbage collector would go through millions of rows again and again, and find nothing."""
    resume = gc.enable if gc.isenabled() else lambda: None  # whoever else paused it resumes it, perhaps before we end
    gc.disable()
    try:
        yield resume
    finally:
        resume()


@contextmanager
def _draft(out: Path) -> Iterator[Path]:
    with atomic_directory(out, is_worth_keeping=_holds_features, manifest=MANIFEST) as draft:
        remove(*draft.glob("*.split.jsonl"))
        try:
            yield draft
        except BaseException:
            if _holds_features(draft):
                log(f"the features made so far are kept in {draft}; the same command goes on from there")
            raise
    remove(out / _ORIGIN)


def _extract(draft: Path, source: ImageSource | None, keys: list[str]) -> EncoderConfig | None:
    """Fills the store, and returns the record of what made its features."""
    embedded = {draft / EMBEDDED_IMAGES / key for key in keys if source and key in source.keys}
    remove(*set(draft.glob(f"{EMBEDDED_IMAGES}/*")) - embedded)
    store_files = [draft / name for name in (INDEX, FEATURES, BOXES)]
    if source is None:
        remove(*store_files)
        return None
    encoder, stamps = source.identity(keys), source.stamp(keys)
    before = read_json(draft / _ORIGIN) if (draft / _ORIGIN).exists() else {}
    with StoreWriter(draft) as writer:
        done = list(writer.entries)
    if before.get("encoder") != encoder.to_json() or any(before["images"].get(key) != stamps.get(key) for key in done):
        remove(*store_files)
    write_json(draft / _ORIGIN, {"encoder": encoder.to_json(), "images": stamps})
    with StoreWriter(draft) as writer, tqdm(initial=len(writer.entries), total=len(keys), unit=" images") as bar:
        for _ in source.write([key for key in keys if key not in writer.entries], writer):
            bar.update()
    return encoder
