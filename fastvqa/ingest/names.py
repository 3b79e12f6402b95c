"""Matches the name by which a question gives its image to the name of a file or of a row of features.

A question's image name matches the file whose path ends in it, so `test/0.jpg` is never `train/0.jpg`. A name that
matches two files is refused. Only these may differ:

- Letter case, the kind of slash, and the suffix.
- COCO's numbers: `9` is `000000000009.jpg` and `COCO_val2014_000000000009.jpg`, but `7` is not `007.jpg`.
- Leading folders that all names share and the disk lacks, such as those of another machine. They are kept if they name
  another split, or a folder beside `--images`.

Implementation:

A source, such as a folder of images, offers names. A question's name is matched only if exactly one offered name fits
it best.
"""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from fastvqa.ingest.split_names import split_in_file_name
from fastvqa.utils.errors import InputError

_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
IMAGE_SUFFIXES = (*_COMMON_SUFFIXES, ".jfif", ".jpe", ".jp2", ".pbm", ".pnm", ".dcm", ".dicom")
ARRAY_SUFFIXES = (".npy", ".npz", ".pth", ".pt")

_ANY_IMAGE_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_ANY_SUFFIX = "|".join(map(re.escape, (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)))
# A name may have several suffixes, as the features of a.jpg have in a.jpg.npy.
_STEM = r"[^.]*+(?:\.[^.]*+)*?"  # as short as it can be; suffixes are tried only at dots, which is much quicker
_STEM_AND_SUFFIX = re.compile(rf"(?P<stem>{_STEM})(?P<suffix>{_ANY_IMAGE_SUFFIX})?(?:{_ANY_SUFFIX})*", re.I)
_COCO_DIGITS = 12
_COCO_STEM = re.compile(rf"(?P<set>(?:coco|abstract_v002)_[a-z]+\d{{4}}_)?(?P<number>\d{{{_COCO_DIGITS}}})")
_MAX_CANDIDATES = 1000  # keeps matching quick when very many folders have a file of the same name

_Folders = tuple[str, ...]  # the folders of a path, outermost first and in lower case


class _ParsedName(NamedTuple):
    """The parts of an image's name."""

    folders: _Folders
    key: str  # what two names must share to match: the stem in lower case, or the number in a COCO name
    stem: str
    suffix: str  # the image suffix in lower case, or empty
    coco_set: str  # such as "coco_val2014_", or empty

    @classmethod
    def parse(cls, name: str) -> Self:
        """Split a name, which may be a path with either kind of slash."""
        if name.isascii() and name.isdigit() and len(name) < _COCO_DIGITS:  # a shortcut: there may be millions of ids
            return cls(folders=(), key=name, stem=name, suffix="", coco_set="")
        *path_parts, file_name = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
        folders = tuple(part.casefold() for part in path_parts if part not in ("", "."))
        stem, suffix = _STEM_AND_SUFFIX.fullmatch(file_name).groups("")  # type: ignore[union-attr]
        if stem == file_name and "." in stem:
            stem = re.sub(r"^(\d+)\.0$", r"\1", stem)  # pandas may write the id 7 as 7.0
        key = stem.casefold()
        coco_set = ""
        if coco := _COCO_STEM.fullmatch(key):
            key = str(int(coco["number"]))
            coco_set = coco["set"] or ""
        return cls(folders=folders, key=key, stem=stem, suffix=suffix.lower(), coco_set=coco_set)


_Offer = tuple[str, _ParsedName]  # a name that the source offers, as it is written and in parts


class NameMatches(NamedTuple):
    """The result of matching the questions' image names to a source."""

    found: dict[str, str]  # for each name that was matched, the source's name
    causes: dict[str, str]  # for each other name, why not, as the end of a sentence such as "is not in photos"
    dropped_folders: str  # leading folders that every name had, and that were ignored to get a match; usually empty


def canonical_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to the alphabetically first one that differs from it only in suffix, case or COCO's numbering.

    This tells which names mean the same image when the images themselves are not at hand, and so cannot be hashed.
    """
    first_spellings: dict[tuple[_Folders, str], str] = {}
    spellings = {}
    for name in sorted(names):
        parsed = _ParsedName.parse(name)
        spellings[name] = first_spellings.setdefault((parsed.folders, parsed.key), name)
    return spellings


class FilenameIndex:
    """The image names that one source offers, indexed for matching.

    Args:
        names: The offered names: paths relative to the source, or ids.
        source: What to call the source in messages.
        roots: The folders that `names` are relative to. A question's name may begin with the last parts of one.
        holds_images: Whether the source holds the images themselves, and not features that were made from them.

    Attributes:
        absent_cause: The cause that `match` gives for a name that nothing fits.
    """

    def __init__(
        self, names: Iterable[str], source: str, roots: Sequence[Path] = (), holds_images: bool = True
    ) -> None:
        self.source = source
        self.absent_cause = f"is not in {source}"
        root_paths = {Path(os.path.abspath(root)) for root in roots} | {root.resolve() for root in roots}
        self._roots = [tuple(part.casefold() for part in path.parts[1:]) for path in root_paths]
        # A name that leads into a folder beside or inside a root means that folder's image. This does not hold for
        # features, which often lie beside the folder of images that the questions name.
        self._nearby_folders: set[str] = set()
        if holds_images:
            for path in root_paths:
                for folder in (*path.parent.glob("*/"), *path.glob("*/")):
                    self._nearby_folders.add(folder.name.casefold())
        # a/b/1.jpg is listed under each of its endings: a/b/1, b/1 and 1.
        self._by_ending: dict[tuple[_Folders, str], list[_Offer]] = {}
        for name in names:
            parsed = _ParsedName.parse(name)
            for start in range(len(parsed.folders) + 1):
                self._by_ending.setdefault((parsed.folders[start:], parsed.key), []).append((name, parsed))

    def match(self, names: Collection[str]) -> NameMatches:
        """Match each of the questions' `names` to an offered name."""
        parsed = {name: _ParsedName.parse(name) for name in names}
        fits = {name: self._best_fits(parts) for name, parts in parsed.items()}

        # If nothing fits, the names may be paths on another machine. A folder that all of them begin with tells no two
        # images apart, so such folders are dropped one at a time.
        common_folders = _common_folders(parsed.values())
        dropped = 0
        while not any(fits.values()) and dropped < len(common_folders):
            if self._leads_to_other_images(common_folders[dropped:]):
                break
            dropped += 1
            for name, parts in parsed.items():
                fits[name] = self._best_fits(parts._replace(folders=parts.folders[dropped:]))

        found = {name: offered[0] for name, offered in fits.items() if len(offered) == 1}
        found = _without_false_conversions(found, parsed)
        causes = {name: self._cause(offered) for name, offered in fits.items() if name not in found}
        dropped_folders = "/".join(common_folders[:dropped]) if found else ""
        return NameMatches(found, causes, dropped_folders)

    def _best_fits(self, name: _ParsedName) -> list[str]:
        """Return the offered names that fit `name` best. Among candidates, the same folders, case and suffix win."""
        offers = self._candidates(name)[:_MAX_CANDIDATES]
        if name.coco_set:
            offers = [(text, parts) for text, parts in offers if parts.coco_set in ("", name.coco_set)]
        # `1.jpg` means the file directly in the root, if there is one. The bare id `1` might be that of any folder.
        if name.suffix or name.folders:
            offers = _prefer_same("folders", name, offers)
        offers = _prefer_same("stem", name, offers)
        offers = _prefer_same("suffix", name, offers)
        return [text for text, _ in offers]

    def _candidates(self, name: _ParsedName) -> list[_Offer]:
        """Return the offers whose whole path ends in `name`, so that cats/1.jpg never matches dogs/1.jpg."""
        if offers := self._by_ending.get((name.folders, name.key)):
            return offers
        # The name may begin with the last folders of a root, as images/1.jpg does for the root /data/images.
        for count in range(1, len(name.folders) + 1):
            if any(root[-count:] == name.folders[:count] for root in self._roots):
                below_root = name.folders[count:]
                endings = self._by_ending.get((below_root, name.key), [])
                offers = [(text, parts) for text, parts in endings if parts.folders == below_root]
                if offers:
                    return offers
        if name.coco_set:  # such a name says which set it is from, so its folder does not matter
            return self._by_ending.get(((), name.key), [])
        return []

    def _leads_to_other_images(self, folders: _Folders) -> bool:
        """Return whether names that begin with `folders` mean other images than the source's.

        They do if they lead to a folder beside or inside the source, or to the images of another split.
        """
        if len(folders) == 1 and folders[0] in self._nearby_folders:
            return True
        named_split = split_in_file_name(folders[0])
        own_splits = self._own_splits()
        return named_split is not None and bool(own_splits) and named_split not in own_splits

    def _own_splits(self) -> set[str]:
        """Return the splits that the source's folders are named for: those inside it, and the last two of each root."""
        inner_folders = {folders[0] for folders, _ in self._by_ending if folders}
        splits = {split for split in map(split_in_file_name, inner_folders) if split}
        for root in self._roots:
            for folder in reversed(root[-2:]):
                if split := split_in_file_name(folder):
                    splits.add(split)
                    break
        return splits

    def _cause(self, offered: list[str]) -> str:
        """Return why a name that these offered names fit was not matched."""
        if len(offered) < 2:
            return self.absent_cause
        if offered[0] == offered[1]:
            return f"comes twice in {self.source}"
        return f"could be {offered[0]} or {offered[1]} in {self.source}; name it with its folder and suffix"


def _prefer_same(part: str, name: _ParsedName, offers: list[_Offer]) -> list[_Offer]:
    """Return the offers that agree with `name` in the field `part`, or all of them if none does."""
    if len(offers) < 2:
        return offers
    same = [(text, parts) for text, parts in offers if getattr(parts, part) == getattr(name, part)]
    return same or offers


def _common_folders(names: Iterable[_ParsedName]) -> _Folders:
    """Return the folders that all `names` begin with."""
    common = []
    for level in zip(*{name.folders for name in names}, strict=False):
        if len(set(level)) > 1:
            break
        common.append(level[0])
    return tuple(common)


def _without_false_conversions(found: dict[str, str], parsed: dict[str, _ParsedName]) -> dict[str, str]:
    """Return `found` without a match of a.png to a.jpg where another question asks for a.jpg itself.

    Otherwise such a match stands, since the image may have been converted to another format.
    """
    converted = set()
    asked_for_exactly = set()
    for name, offered in found.items():
        suffix = parsed[name].suffix
        if not suffix:
            continue
        if suffix == _ParsedName.parse(offered).suffix:
            asked_for_exactly.add(offered)
        else:
            converted.add(name)
    return {
        name: offered for name, offered in found.items() if not (name in converted and offered in asked_for_exactly)
    }


def files_under(folder: Path, suffixes: Collection[str], exclude: bool = False) -> list[str]:
    """Return the sorted relative paths of the files in `folder` and its subfolders that have one of `suffixes`.

    With `exclude`, return those that have none of them. Hidden files and folders are left out. Links to folders are
    followed, and each folder is visited once.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    paths = []
    visited = set()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            subfolders.clear()
            continue
        visited.add(real_parent)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        prefix = Path(parent).relative_to(folder)
        for name in files:
            has_suffix = os.path.splitext(name)[1].lower() in suffixes
            if has_suffix != exclude and not name.startswith("."):
                paths.append((prefix / name).as_posix())
    return sorted(paths)
