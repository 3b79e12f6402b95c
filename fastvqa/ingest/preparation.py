"""Builds a data folder. It appears whole or not at all, and feature extraction goes on where it was stopped."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastvqa.data.folder import MANIFEST, cut_by_image, write_folder
from fastvqa.data.question import Question, words_of
from fastvqa.data.question_types import OTHER, frequent_openings, type_of
from fastvqa.data.store import BOXES, FEATURES, INDEX, PICTURES, FeatureStore, StoreWriter
from fastvqa.ingest.image_sources import ImageSource, Imported, Pictures, Reused
from fastvqa.ingest.names import one_spelling
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import column_advice, skip_or_refuse
from fastvqa.ingest.split_names import check_split_name, in_split_order, split_name
from fastvqa.ingest.splits import Splits, read_splits
from fastvqa.ingest.summary import Summary, summarise
from fastvqa.utils.console import log
from fastvqa.utils.device import choose_device
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import LOCK, PARTIAL, locked, read_json, sync, write_json

AnyPath = str | PathLike[str]
_ORIGIN = "origin.json"


def prepare(
    source: AnyPath | None = None,
    *,
    out: AnyPath,
    split: Mapping[str, AnyPath | Sequence[AnyPath]] | None = None,
    val_from: str | None = None,
    images: AnyPath | None = None,
    features: AnyPath | Sequence[AnyPath] | None = None,
    no_images: bool = False,
    encoder: AnyPath | None = None,
    grid: int | None = None,
    features_name: str | None = None,
    device: str | None = None,
    **reading: Any,
) -> Summary:
    """`python -m fastvqa.prepare`, with its flags as keywords. The result also serves as the path of the folder."""
    options = ReadOptions(**reading)
    named, feature_paths = _named_splits(split or {}), _paths(features)
    encodes = not feature_paths and not no_images
    if source is None and not named:
        raise InputError("give a SOURCE folder or file, or --split NAME FILE")
    if (images is not None) + bool(feature_paths) + no_images > 1:
        raise InputError("give one of --images, --features and --no-images")
    if ((encoder or grid is not None) and not encodes) or (features_name and not feature_paths):
        raise InputError("--encoder and --grid go with --images, and --features-name with --features")
    with _draft(Path(out)) as draft, ExitStack() as stack:
        pictures = draft / PICTURES if encodes else None
        splits, notes, columns = read_splits(None if source is None else Path(source), named, options, pictures)
        embedded = {q.image: draft / PICTURES / q.image for rows in splits.values() for q in rows if q.named_image}
        image_source: ImageSource | None = None
        if feature_paths:
            image_source = _features(feature_paths, features_name, stack)
        elif encodes and images is None and not embedded:
            raise InputError("the questions' files hold no pictures, so give --images, --features or --no-images")
        elif encodes:
            folder, name = None if images is None else Path(images), None if encoder is None else str(encoder)
            image_source = Pictures(folder, embedded, name, grid, choose_device(device))
        matches = None
        if image_source:
            matches, matching_notes = _match_images(splits, image_source, columns, options.skip_bad_rows)
            notes += matching_notes
        splits = _with_image_keys(splits, matches)
        if val_from:
            splits = _with_val(splits, val_from)
            notes.append(f"val: half the images of {val_from}")
        splits, openings = with_types(splits)
        keys = sorted({q.image for questions in splits.values() for q in questions}) if image_source else []
        identity = _extract(draft, image_source, keys)
        write_folder(draft, splits, openings, identity)
        store = FeatureStore.open(draft) if image_source else None
        return summarise(Path(out), splits, store, identity, notes)


def _paths(paths: AnyPath | Sequence[AnyPath] | None) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths or ()]


def _named_splits(split: Mapping[str, AnyPath | Sequence[AnyPath]]) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {}
    for text, files in split.items():
        # `dev` may stand beside a val of the user's own, so only val's own spellings are changed here.
        name = "val" if text.lower() != "dev" and split_name(text) == "val" else text.lower()
        check_split_name(name)
        if name in named or not _paths(files):
            raise InputError(f"--split {name} takes at least one file, and may be given once")
        named[name] = _paths(files)
    return named


def _features(paths: list[Path], name: str | None, stack: ExitStack) -> ImageSource:
    if not any((path / MANIFEST).is_file() for path in paths):
        return Imported(paths, name, stack)
    if len(paths) > 1 or name:
        raise InputError("--features takes prepared data alone, and with the name that its features already have")
    return Reused(paths[0])


def _with_val(splits: Splits, name: str) -> Splits:
    if "val" in splits or name not in splits:
        raise InputError(f"--val-from needs a split {name!r} and no val, and the splits are {', '.join(splits)}")
    val, rest = cut_by_image(splits[name], 0.5)
    if not rest:
        raise InputError(f"--val-from {name} needs at least two images there")
    return in_split_order(splits | {"val": val, name: rest})


def _match_images(
    splits: Splits, source: ImageSource, columns: list[str], skip: bool
) -> tuple[dict[str, str], list[str]]:
    """Each image's key in `source`, and notes. One from inside a file is looked for under the name it had there."""
    names = {q.image: q.named_image or q.image for questions in splits.values() for q in questions if q.image}
    advice = column_advice(columns, "image")
    if not names:
        raise InputError(f"there is no image: {advice}. For questions alone, use --no-images")
    keys = {image: image for image in names if image in source.keys}
    names = {image: name for image, name in names.items() if image not in keys}
    matches, causes, dropped = source.index.match(set(names.values()))
    notes = [f"images: every name begins with {dropped}/, which was left out to find them"] if dropped else []
    owners: dict[str, str] = {}
    for image, name in names.items():
        if image != name and name in matches and owners.setdefault(name, image) != image:
            causes[name] = "is the name of several different pictures; leave out --features to encode them"
    keys |= {image: matches[name] for image, name in names.items() if name not in causes}
    share = f"{len(causes):,} of {len(set(names.values())):,} images are missing or unclear"
    faults = {image: f"image {name} {causes[name]} ({share})" for image, name in names.items() if name in causes}
    faults[""] = "there is no image, though others have one"
    bad_rows = [f"split {s}, id {q.id}: {faults[q.image]}" for s in splits for q in splits[s] if q.image in faults]
    any_left = all(any(q.image in keys for q in questions) for questions in splits.values())
    try:
        return keys, notes + skip_or_refuse(bad_rows, skip, any_left)
    except InputError as error:
        if keys:
            raise
        raise InputError(f"{error}. If the wrong column was taken for the image, {advice}") from None


def _with_image_keys(splits: Splits, matches: dict[str, str] | None) -> Splits:
    """Each question with the key of its image in the store, and with a name to cut by that no source changes."""
    cut_keys = one_spelling({q.image for questions in splits.values() for q in questions})
    keys = matches or {name: name for name in cut_keys}
    first: dict[str, str] = {}  # two spellings of one image must not fall on both sides of a cut
    cut_keys = {name: first.setdefault(keys[name], cut) for name, cut in cut_keys.items() if name in keys}

    def keyed(q: Question) -> Question:
        key = keys[q.image]
        cut_key = "" if cut_keys[q.image] == key else cut_keys[q.image]
        return q._replace(image=key, named_image=q.named_image or q.image, cut_key=cut_key) if matches or cut_key else q

    return {split: [keyed(q) for q in questions if q.image in keys] for split, questions in splits.items()}


def with_types(splits: Splits) -> tuple[Splits, list[str]]:
    """Gives a type to each question that has none, and returns the opening words by which that was done."""
    train = splits.get("train") or next(iter(splits.values()))
    types, sample = {q.type for q in train} - {"", OTHER}, train[:2000]
    # VQA's types are themselves opening words, and then they are the rule for untyped questions too.
    opens = sum(" ".join(words_of(q.text)).startswith(q.type) for q in sample if q.type in types)
    openings = sorted(types) if 2 * opens > len(sample) else frequent_openings(q.text for q in train)
    rule = set(openings)
    typed = {
        name: [q if q.type else q._replace(type=type_of(q.text, rule)) for q in questions]
        for name, questions in splits.items()
    }
    return typed, openings


@contextmanager
def _draft(out: Path) -> Iterator[Path]:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists; choose another --out")
    out = out.resolve()
    draft = out.with_name(out.name + PARTIAL)
    draft.mkdir(parents=True, exist_ok=True)
    if not (draft / LOCK).exists() and not (draft / _ORIGIN).exists() and any(draft.iterdir()):
        raise InputError(f"{draft} is in the way, and was not made by fastvqa.prepare; choose another --out")
    with locked(draft):
        for stale in draft.glob("*.split.jsonl"):
            stale.unlink()
        try:
            yield draft
        except BaseException:
            if (draft / INDEX).exists() and (draft / INDEX).stat().st_size:
                log(f"the features made so far are kept in {draft}; the same command goes on from there")
            else:
                shutil.rmtree(draft)
            raise
        for file in draft.rglob("*"):
            sync(file)
        draft.rename(out)
        (out / _ORIGIN).unlink(missing_ok=True)
    (out / LOCK).unlink(missing_ok=True)


def _discard_features(draft: Path) -> None:
    for name in (INDEX, FEATURES, BOXES):
        (draft / name).unlink(missing_ok=True)


def _extract(draft: Path, source: ImageSource | None, keys: list[str]) -> dict[str, str] | None:
    """Fills the store, and returns the record of what made its features."""
    for stale in set(draft.glob(f"{PICTURES}/*")) - {
        draft / PICTURES / key for key in keys if source and key in source.keys
    }:
        stale.unlink()
    if source is None:
        _discard_features(draft)
        return None
    origin: dict[str, Any] = {"encoder": source.identity(), "images": source.stamp(keys)}
    before = read_json(draft / _ORIGIN) if (draft / _ORIGIN).exists() else dict[str, Any](encoder=None)
    with StoreWriter(draft) as writer:
        done = list(writer.entries)
    unchanged = before["encoder"] == origin["encoder"] and all(
        before["images"].get(key) == origin["images"].get(key) for key in done
    )
    if not unchanged:
        _discard_features(draft)
    write_json(draft / _ORIGIN, origin)
    with StoreWriter(draft) as writer, tqdm(initial=len(writer.entries), total=len(keys), unit=" images") as bar:
        for _ in source.write([key for key in keys if key not in writer.entries], writer):
            bar.update()
    return origin["encoder"]
