"""Matching the name by which a question knows its image to the name of a file or of a row of features."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path

from fastvqa.utils.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
_SUFFIX = re.compile("(" + "|".join(re.escape(suffix) for suffix in (*IMAGE_SUFFIXES, ".npy")) + ")+$", re.I)


def _forms(name: str) -> list[str]:
    """From the exact name to the loosest: without suffix, case, folder, and then COCO's prefix and leading zeros."""
    exact = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
    base = exact.rpartition("/")[2]
    stem = _SUFFIX.sub("", base)
    number = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)(?:\.0)?", stem.casefold())
    return [exact, _SUFFIX.sub("", exact), base, stem, stem.casefold(), number[1] if number else stem.casefold()]


class FilenameIndex:
    """The names that a source offers."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        self.source = source
        self._by_form: list[dict[str, list[str]]] = [{} for _ in _forms("")]
        for name in names:
            for table, form in zip(self._by_form, _forms(name), strict=True):
                table.setdefault(form, []).append(name)

    def _find(self, wanted: str) -> list[str]:
        forms = _forms(wanted)
        found = next((table[form] for table, form in zip(self._by_form, forms, strict=True) if form in table), [])

        def agrees(name: str) -> bool:
            """Where both names give a folder, one must end in the other: cats/1.jpg is not dogs/1.jpg."""
            folders = (reversed(path.casefold().split("/")[:-1]) for path in (forms[0], _forms(name)[0]))
            return all(ours == theirs for ours, theirs in zip(*folders, strict=False))

        return [name for name in found if name == wanted or agrees(name)]

    def match(self, wanted: dict[str, str]) -> dict[str, str]:
        """The offered name for each wanted one. `wanted` says who asks for each, for the messages."""
        found = {name: self._find(name) for name in wanted}
        if missing := [name for name, offers in found.items() if not offers]:
            share = f"{len(missing):,} of {len(found):,} images are missing"
            raise InputError(f"{wanted[missing[0]]}: image {missing[0]} is not in {self.source} ({share})")
        for name, offers in found.items():
            if len(offers) > 1:
                cause = "comes twice" if offers[0] == offers[1] else f"could be {offers[0]} or {offers[1]}"
                raise InputError(f"{wanted[name]}: image {name} {cause} in {self.source}")
        return {name: offers[0] for name, offers in found.items()}


def files_under(folder: Path, suffixes: Collection[str]) -> list[str]:
    """Paths relative to `folder`. Links to folders are followed, each folder once."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        chosen = (name for name in files if os.path.splitext(name)[1].lower() in suffixes and not name.startswith("."))
        prefix = Path(parent).relative_to(folder)
        found += [(prefix / name).as_posix() for name in chosen]
    return sorted(found)
