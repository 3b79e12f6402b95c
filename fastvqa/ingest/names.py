"""Matching the name by which a question knows its image to the name of a file or of a row of features."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fastvqa.ingest.split_names import split_in_file_name
from fastvqa.utils.errors import InputError

_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
IMAGE_SUFFIXES = (*_COMMON_SUFFIXES, ".jfif", ".jpe", ".jp2", ".pbm", ".pnm", ".dcm", ".dicom")
ARRAY_SUFFIXES = (".npy", ".npz", ".pth", ".pt")
_SUFFIXES = re.compile(
    rf"(?P<stem>.*?)(?P<suffix>{'|'.join(map(re.escape, IMAGE_SUFFIXES))})?"
    rf"(?:{'|'.join(map(re.escape, (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)))})*",
    re.I | re.S,
)
_COCO = re.compile(r"((?:coco|abstract_v002)_[a-z]+\d{4}_)?(\d{12})")


class _Name(NamedTuple):
    folders: tuple[str, ...]  # these and `key` ignore case
    key: str  # the stem, or the number in a COCO name
    stem: str
    suffix: str  # of a picture
    coco_set: str  # such as coco_val2014_

    @classmethod
    def of(cls, name: str) -> "_Name":
        if name.isascii() and name.isdigit() and len(name) < 12:  # an id, by the million
            return cls((), name, name, "", "")
        *folders, base = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
        stem, suffix = _SUFFIXES.fullmatch(base).groups("")  # type: ignore[union-attr]
        stem = re.sub(r"^(\d+)\.0$", r"\1", stem) if stem == base else stem  # as pandas writes an id
        coco = _COCO.fullmatch(stem.casefold())
        key, coco_set = (str(int(coco[2])), coco[1] or "") if coco else (stem.casefold(), "")
        return cls(tuple(f.casefold() for f in folders if f not in ("", ".")), key, stem, suffix.lower(), coco_set)


def canonical_spellings(names: Iterable[str]) -> dict[str, str]:
    """For each name, the first of those that differ from it only in suffix, case or COCO's way to write a number."""
    first: dict[tuple[tuple[str, ...], str], str] = {}
    return {name: first.setdefault(_Name.of(name)[:2], name) for name in sorted(names)}


class FilenameIndex:
    """The names that a source offers. `roots` are the folders that they lie in, which a question may name too."""

    def __init__(self, names: Iterable[str], source: str, roots: Sequence[Path] = (), pictures: bool = True) -> None:
        self.source, self.absence = source, f"is not in {source}"
        paths = {path for root in roots for path in (Path(os.path.abspath(root)), root.resolve())}
        self._roots = [tuple(part.casefold() for part in path.parts[1:]) for path in paths]
        # Features rightly lie beside the folder of pictures that the questions name.
        beside = [other for path in paths for other in (*path.parent.glob("*/"), *path.glob("*/"))] if pictures else []
        self._neighbours = {other.name.casefold() for other in beside}
        self._by_ending: dict[tuple[tuple[str, ...], str], list[tuple[str, _Name]]] = {}
        for name in names:
            parts = _Name.of(name)
            for start in range(len(parts.folders) + 1):
                self._by_ending.setdefault((parts.folders[start:], parts.key), []).append((name, parts))

    def _candidates(self, name: _Name) -> list[tuple[str, _Name]]:
        """The files whose whole path ends in the name: cats/1.jpg is never dogs/1.jpg."""
        offers = self._by_ending.get((name.folders, name.key), [])
        for count in range(1, len(name.folders) + 1):
            if not offers and any(root[-count:] == name.folders[:count] for root in self._roots):
                below = name.folders[count:]
                offers = [pair for pair in self._by_ending.get((below, name.key), []) if pair[1].folders == below]
        if not offers and name.coco_set:  # such a name says which set it is from, whatever its folder
            offers = self._by_ending.get(((), name.key), [])
        return offers

    def _find(self, name: _Name) -> list[str]:
        offers = self._candidates(name)[:1000]
        offers = [(text, o) for text, o in offers if not (o.coco_set and name.coco_set) or o.coco_set == name.coco_set]
        if name.suffix or name.folders:  # a file beside the root is meant, but a bare id might be any folder's
            offers = [(text, o) for text, o in offers if o.folders == name.folders] or offers
        offers = [(text, o) for text, o in offers if o.stem == name.stem] or offers
        offers = [(text, o) for text, o in offers if o.suffix == name.suffix] or offers
        return [text for text, _ in offers]

    def match(self, names: Collection[str]) -> tuple[dict[str, str], dict[str, str], str]:
        """The offered name for each name that has exactly one; why each other has none; and any folder left out."""
        parsed = {name: _Name.of(name) for name in names}
        levels = zip(*{parts.folders for parts in parsed.values()}, strict=False)
        shared = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        offers, dropped = {name: self._find(parts) for name, parts in parsed.items()}, 0
        # Names from another machine: a folder that all of them share tells none apart.
        while not any(offers.values()) and dropped < len(shared) and not self._is_elsewhere(shared[dropped:]):
            dropped += 1
            offers = {name: self._find(p._replace(folders=p.folders[dropped:])) for name, p in parsed.items()}
        matches = {name: texts[0] for name, texts in offers.items() if len(texts) == 1}
        # a.png may have been saved again as a.jpg, but not if a.jpg is another question's picture.
        resaved = {name for name, text in matches.items() if parsed[name].suffix not in ("", _Name.of(text).suffix)}
        taken = {text for name, text in matches.items() if parsed[name].suffix and name not in resaved}
        matches = {name: text for name, text in matches.items() if not (name in resaved and text in taken)}
        causes = {name: self._cause(texts) for name, texts in offers.items() if name not in matches}
        return matches, causes, "/".join(shared[:dropped]) if matches else ""

    def _is_elsewhere(self, folders: Sequence[str]) -> bool:
        """Whether these are pictures of another split, or of a folder that lies beside the source or in it."""
        folder = folders[0]
        if len(folders) == 1 and folder in self._neighbours:
            return True
        own_splits = {next(filter(None, map(split_in_file_name, root[:-3:-1])), None) for root in self._roots} - {None}
        own_splits |= {split_in_file_name(folders[0]) for folders, _ in self._by_ending if folders} - {None}
        return bool(own_splits) and split_in_file_name(folder) not in (None, *own_splits)

    def _cause(self, offers: list[str]) -> str:
        if len(offers) < 2:
            return self.absence
        if offers[0] == offers[1]:
            return f"comes twice in {self.source}"
        return f"could be {offers[0]} or {offers[1]} in {self.source}; name it with its folder and suffix"


def files_under(folder: Path, suffixes: Collection[str], others: bool = False) -> list[str]:
    """Paths in `folder` with these suffixes, or all the `others`. Links to folders are followed, each folder once."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    paths, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        chosen = (n for n in files if (os.path.splitext(n)[1].lower() in suffixes) != others and not n.startswith("."))
        prefix = Path(parent).relative_to(folder)
        paths += [(prefix / name).as_posix() for name in chosen]
    return sorted(paths)
