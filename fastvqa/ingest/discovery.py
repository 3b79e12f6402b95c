"""Finds the splits of a data set from its folder or its one file."""

import re
from collections.abc import Collection
from pathlib import Path

from fastvqa.data.question import Question
from fastvqa.ingest.layouts import Record, read_questions
from fastvqa.utils.errors import InputError

_TABLE = re.compile(r"\.(json|jsonl|ndjson|csv|tsv)(\.gz)?$|\.gzip$", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test[-_]?dev|test)(?:ing|idation|id)?(?![a-z])")
_OWN_TEST = re.compile(r"test([-_](?!q|an)[a-z0-9]+)?")  # test_ood, but not test_questions or test_annotations
_NAMES = {"dev": "val", "testdev": "test_dev", "test-dev": "test_dev"}
_DERIVED = re.compile(r"target|label|readme|licen[cs]e|complementary", re.I)  # files that lie beside the questions


def discover(source: Path, skip: Collection[str] = ()) -> tuple[dict[str, list[Question]], list[str]]:
    """The splits other than `skip`, and a line for each that says where it came from."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    files = [source] if source.is_file() else sorted(f for f in source.iterdir() if _is_table(f))
    named: dict[str, list[Path]] = {}
    for file in files if source.is_dir() else ():
        if words := _SPLIT.findall(file.name.lower()):
            named.setdefault(_NAMES.get(words[-1], words[-1]), []).append(file)
    if not named and len(files) == 1:
        splits = {name: own for name, own in _one_file(files[0]).items() if name not in skip}
        return splits, [f"{name}: {files[0].name}" for name in splits]
    if not named:
        raise InputError(f"no file in {source} is named for train, val or test; name them with --split NAME FILE")
    stems = [path.name.lower().partition(".")[0] for path in named.get("test", ())]
    if len(set(stems)) == len(stems) > 1 and all(_OWN_TEST.fullmatch(stem) for stem in stems):
        named |= {stem: [path] for stem, path in zip(stems, named.pop("test"), strict=True)}
    named = {name: paths for name, paths in named.items() if name not in skip}
    for name, paths in named.items():
        if len(paths) > 2:
            listed = ", ".join(path.name for path in paths)
            raise InputError(f"{source} has {len(paths)} files for {name} ({listed}); choose with --split {name} FILE")
    # VQA's own val is what papers report on, so nothing may be fitted on it.
    if any(re.search(r"mscoco_val20\d\d", path.name) for path in named.get("val", ())):
        named["test_val"] = named.pop("val")
    order = sorted(named, key=lambda name: (name != "train", name != "val", name))
    notes = [f"{name}: {', '.join(path.name for path in named[name])}" for name in order]
    notes += [f"not used: {file.name}" for file in files if all(file not in paths for paths in named.values())]
    return {name: read_questions(named[name]) for name in order}, notes


def _is_table(file: Path) -> bool:
    name = file.name.lower()
    if _DERIVED.search(name) or name[0] in ".~" or not file.is_file():
        return False
    return bool(_TABLE.search(name) or (name.endswith(".txt") and _SPLIT.search(name)))


def _one_file(path: Path) -> dict[str, list[Question]]:
    """Its `split` column or VQA-RAD's `phrase_type` divides it. With neither, it is all train."""
    names: list[str] = []

    def note(record: Record) -> None:
        name = str(record.get("split") or "").strip().lower()
        if not name and "phrase_type" in record:
            name = "test" if str(record["phrase_type"]).startswith("test") else "train"
        match = _SPLIT.fullmatch(name)
        names.append(_NAMES.get(match[1], match[1]) if match else name)

    splits: dict[str, list[Question]] = {}
    for question, name in zip(read_questions([path], seen=note), names, strict=True):
        if not name and any(names):
            raise InputError(f"{path}: id {question.id} has no split, though other records have one")
        splits.setdefault(name or "train", []).append(question)
    return dict(sorted(splits.items(), key=lambda pair: (pair[0] != "train", pair[0] != "val", pair[0])))
