"""Builds a data folder. It appears whole or not at all, and feature extraction goes on where it was stopped."""

import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fastvqa.data.encoder import Encoder
from fastvqa.data.folder import write_folder
from fastvqa.data.question import Question, words_of
from fastvqa.data.question_types import OTHER, frequent_openings, type_of
from fastvqa.data.store import BOXES, FEATURES, INDEX, Regions, StoreWriter
from fastvqa.ingest import features
from fastvqa.ingest.names import IMAGE_SUFFIXES, FilenameIndex, files_under
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import LOCK, PARTIAL, locked, read_json, sync, write_json

Splits = dict[str, list[Question]]
_ORIGIN = "origin.json"
_ENCODED_AT_ONCE = 16


class Images:
    """A source of features for named images."""

    catalogue: FilenameIndex
    identity: dict[str, str]

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        """Something for each image that changes when its source does."""
        raise NotImplementedError

    def write(self, names: Sequence[str], add: Callable[[Regions, str], None]) -> None:
        raise NotImplementedError


def _stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns]


class Pictures(Images):
    def __init__(self, folder: Path, encoder: str, device: torch.device) -> None:
        self.folder, self.catalogue = folder, FilenameIndex(files_under(folder, IMAGE_SUFFIXES), str(folder))
        self.encoder = Encoder(encoder, device)
        self.identity = self.encoder.identity()

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: _stamp(self.folder / name) for name in names}

    def write(self, names: Sequence[str], add: Callable[[Regions, str], None]) -> None:
        for start in range(0, len(names), _ENCODED_AT_ONCE):
            chosen = names[start : start + _ENCODED_AT_ONCE]
            for regions in self.encoder([self.folder / name for name in chosen], chosen):
                add(regions, str(self.folder / regions.key))


class Imported(Images):
    def __init__(self, paths: Sequence[Path], name: str, stack: ExitStack) -> None:
        offers = features.offers(paths, stack)
        self.paths, self.offers = paths, {offer.name: offer for offer in offers}
        self.catalogue = FilenameIndex((offer.name for offer in offers), ", ".join(map(str, paths)))
        self.identity = {"kind": "imported", "name": name}

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        files = zlib.crc32(ascii([_stamp(path) for path in self.paths if path.is_file()]).encode())
        folders = [path for path in self.paths if path.is_dir()]
        return {name: [files, *(_stamp(f / name) for f in folders if (f / name).is_file())] for name in names}

    def write(self, names: Sequence[str], add: Callable[[Regions, str], None]) -> None:
        wanted = set(names)
        for name, offer in self.offers.items():  # in the source's order, which a gzipped file needs
            if name in wanted:
                add(offer.read(), offer.where)


def with_types(splits: Splits) -> tuple[Splits, list[str]]:
    """Gives a type to each question that has none, and returns the opening words by which that was done."""
    train = splits.get("train") or next(iter(splits.values()))
    named = {q.type for q in train} - {"", OTHER}
    # VQA's types are themselves opening words, and then they are the rule for untyped questions too.
    opens = sum(" ".join(words_of(q.text)).startswith(q.type) for q in train[:2000] if q.type in named)
    openings = sorted(named) if 2 * opens > len(train[:2000]) else frequent_openings(q.text for q in train)
    rule = set(openings)
    typed = {
        name: [q if q.type else q._replace(type=type_of(q.text, rule)) for q in own] for name, own in splits.items()
    }
    return typed, openings


def check_names(names: Sequence[str]) -> None:
    for name in names:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
            raise InputError(f"a split's name must be up to 40 letters, digits, - and _, got {name!r}")


def check_free(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists; choose another --out")


def prepare(out: Path, splits: Splits, images: Images | None) -> None:
    check_names(list(splits))
    splits, openings = with_types(splits)
    names: dict[str, str] = {}
    if images:
        wanted: dict[str, str] = {}
        for split, questions in splits.items():
            for q in questions:
                if not q.image:
                    raise InputError(
                        f"split {split}, id {q.id}: there is no image; for questions alone, use --no-images"
                    )
                if q.image not in wanted:
                    wanted[q.image] = f"split {split}, id {q.id}"
        names = images.catalogue.match(wanted)
        # Two spellings of one image become one key, or a cut by image could put it on both sides.
        splits = {
            split: [q._replace(image=names[q.image], named_image=q.image) for q in own] for split, own in splits.items()
        }
    with _draft(out) as draft:
        if images:
            _extract(draft, images, sorted(set(names.values())))
        else:
            _discard_features(draft)
        write_folder(draft, splits, openings, images.identity if images else None)


@contextmanager
def _draft(out: Path) -> Iterator[Path]:
    check_free(out)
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
        for file in draft.iterdir():
            sync(file)
        draft.rename(out)
        (out / _ORIGIN).unlink(missing_ok=True)
    (out / LOCK).unlink(missing_ok=True)


def _discard_features(draft: Path) -> None:
    for name in (INDEX, FEATURES, BOXES):
        (draft / name).unlink(missing_ok=True)


def _extract(draft: Path, images: Images, names: list[str]) -> None:
    origin: dict[str, Any] = {"encoder": images.identity, "images": images.stamp(names)}
    before = read_json(draft / _ORIGIN) if (draft / _ORIGIN).exists() else dict[str, Any](encoder=None)
    with StoreWriter(draft) as writer:
        done = list(writer.entries)
    unchanged = before["encoder"] == origin["encoder"] and all(
        before["images"].get(name) == origin["images"].get(name) for name in done
    )
    if not unchanged:
        _discard_features(draft)
    write_json(draft / _ORIGIN, origin)
    with StoreWriter(draft) as writer, tqdm(initial=len(writer.entries), total=len(names), unit=" images") as bar:

        def add(regions: Regions, where: str) -> None:
            writer.add(regions, where)
            bar.update()

        images.write([name for name in names if name not in writer.entries], add)
