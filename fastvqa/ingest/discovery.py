"""Finds the splits of a data set from its folder, its one file, or the files that the user names."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from fastvqa.ingest.layouts import QuestionFile, Row, read_file
from fastvqa.ingest.names import ARRAY_SUFFIXES, IMAGE_SUFFIXES
from fastvqa.ingest.reading import NoQuestionsError, Reading, counted, listed
from fastvqa.ingest.split_names import check_split_name, split_in_name, split_order, usual_split
from fastvqa.ingest.splits import Splits, checked, divide, join, under_one_rule
from fastvqa.utils.errors import InputError

_TABLE = re.compile(r"\.(json|jsonl|ndjson|csv|tsv|xlsx|xlsm|xls|parquet|arrow)(\.gz)?$|\.gzip$", re.I)
_MAYBE_TABLE = re.compile(r"\.(txt|pkl|pickle)(\.gz)?$|imdb.*\.npy$", re.I)
_SHARD = re.compile(r"[-_]?(\d+)-of-(\d+)(?:-[0-9a-f]{8,})?|^(?:part[-_]?)?\d+(?=\.)|[-_](?:part|shard)[-_]?\d+")
_OWN_TEST = re.compile(r"test([-_](?!q|an)[a-z0-9]+)?")  # test_ood, but not test_questions or test_annotations
Groups = dict[str | None, list[QuestionFile]]  # the files of each split; under None, those that divide themselves


def read_splits(source: Path | None, named: Mapping[str, Sequence[Path]], reading: Reading) -> Splits:
    """The splits of `source`, with those in `named` put in their place or added."""
    groups: Groups = {}
    if source is not None:
        taken = {path.resolve() for paths in named.values() for path in paths}
        groups = _discover(source, named, taken, reading)
    groups |= {name: [read_file(path, reading, is_named=True) for path in paths] for name, paths in named.items()}
    reading.check_chosen_columns()
    splits: dict[str, list[Row]] = {}
    for group, files in groups.items():
        for file in files:
            if group == "train" and len(file.unknown_splits) > 1:
                raise InputError(
                    f"{file.path} has a split column with the values {listed(file.unknown_splits, 5)}. Write them as "
                    "train, val and test, or train on all rows with --column split="
                )
        rows = join(files, reading)
        if group and _stays_whole(group, {row.split for row in rows}, group in named):
            parts = {group: rows}
        else:
            parts = divide(rows, group, reading)
        for name, part in parts.items():
            if name != group and group is not None and (name in groups or name in splits):
                row = next(row for row in part if row.split)
                raise InputError(
                    f"{row.where}: its split is {name!r}, but the file is {group}'s and {name} has another; "
                    "--column split= ignores the column"
                )
            if group is not None or name not in named:
                splits[name] = checked(part, reading)
    reading.settle(usable=bool(splits) and all(splits.values()))
    if "eval" in splits and "eval" not in named and "test" in splits and "val" not in splits:
        splits["val"] = splits.pop("eval")  # without a test beside it, it may be the test, and is only scored
    splits = {name: splits[name] for name in sorted(splits, key=split_order)}
    _describe(splits, groups, reading)
    return under_one_rule(splits, reading)


def _stays_whole(group: str, labels: set[str], is_chosen: bool) -> bool:
    """Whether a file's column only repeats its name, as `test` does in test_ood.csv, or --split overrules it."""
    labels = labels - {""}
    same = {*group.replace("-", "_").split("_"), group} | ({"val"} if group == "eval" else set())
    return len(labels) < 2 and (is_chosen or labels <= same)


def _describe(splits: dict[str, list[Row]], groups: Groups, reading: Reading) -> None:
    files, lines = [file for group in groups.values() for file in group], []
    for name, rows in splits.items():
        check_split_name(name)
        holders = [group for group in groups.values() if any(file.path == rows[0].path for file in group)]
        lines.append(f"{name}: {listed((file.path.name for file in groups.get(name, holders[0])), 4)}")
    by_columns: dict[str, list[str]] = {}
    for file in files:
        by_columns.setdefault(file.describe(), []).append(file.path.name)
    lines += [f"columns of {listed(names, 4)}: {columns}" for columns, names in by_columns.items()]
    reading.notes[:0] = lines
    train = splits.get("train")
    if train and not train[0].question.answers:
        file = next(file for file in files if file.path == train[0].path)
        if file.unused or "answer" in file.roles or len(splits) > 1:
            raise InputError(
                f"{file.path} has no answers to train on: {reading.advice('answer')}, or give the file of answers as "
                "well. For questions that are only to be answered, use --split test FILE"
            )


def _discover(source: Path, skip: Collection[str], taken: set[Path], reading: Reading) -> Groups:
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if source.is_file():
        return {None: [read_file(source, reading)]}
    everything = _files_in(source)
    named = _by_split(everything, source)
    if not named:  # Hugging Face and others keep them one or two folders down
        everything += [path for folder in _split_folders(source) for path in _files_in(folder)]
        named = _by_split(everything, source)
    reasons: dict[Path, str] = {}
    groups: Groups = {}
    if named:
        for name, paths in named.items():
            if name not in skip:
                groups |= _read_split(name, [p for p in paths if p.resolve() not in taken], source, reasons, reading)
    else:
        tables = [path for path in everything if _TABLE.search(path.name) and path.resolve() not in taken]
        if len({_SHARD.sub("", path.name) for path in tables}) == 1:
            _check_shards(tables)
            groups[None] = [read_file(path, reading) for path in tables]
    if not groups and not any(name in skip for name in named):
        if reasons:
            raise InputError(next(iter(reasons.values())))
        raise InputError(
            f"no file in {source} is named for train, val or test"
            + (f" (it has {listed(path.name for path in everything)})" if everything else "")
            + "; give one file as SOURCE, or name them with --split NAME FILE"
        )
    used = {file.path.resolve() for files in groups.values() for file in files} | taken
    unused = [path for path in everything if path.resolve() not in used]
    if names := _unused_names(unused, source, reasons):
        reading.notes.append(f"not used: {listed(names, 100)}")
    return groups


def _unused_names(paths: Sequence[Path], source: Path, reasons: Collection[Path]) -> list[str]:
    """Without the pictures, or the arrays of features, that may lie beside the questions."""
    suffixes = Counter(path.suffix.lower() for path in paths)
    many = {
        suffix for suffix in (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES) if suffix in IMAGE_SUFFIXES or suffixes[suffix] > 10
    }
    return [
        f"{path.relative_to(source)}{' (no questions found)' if path in reasons else ''}"
        for path in paths
        if path.suffix.lower() not in many
    ]


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] not in ".~")


def _split_folders(folder: Path, depth: int = 2) -> list[Path]:
    inside = sorted(path for path in folder.iterdir() if path.is_dir())
    holders = [path for path in inside if path.name.lower() in ("data", "questions", "annotations", "qas")]
    deeper = [path for holder in holders for path in _split_folders(holder, depth - 1)] if depth > 1 else []
    return [*holders, *deeper, *(path for path in inside if usual_split(path.name))]


def _by_split(paths: Sequence[Path], source: Path) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {}
    for path in paths:
        by_folder = None if path.parent == source else usual_split(path.parent.name)
        is_table = _TABLE.search(path.name) or (_MAYBE_TABLE.search(path.name) and split_in_name(path.name))
        if is_table and (name := by_folder or split_in_name(path.name)):
            named.setdefault(name, []).append(path)
    return dict(sorted(named.items(), key=lambda pair: split_order(pair[0])))


def _read_split(name: str, paths: list[Path], source: Path, reasons: dict[Path, str], reading: Reading) -> Groups:
    """A file is known to hold questions by its content. One that lies beside such a file may hold anything."""
    files, refusals = [], []
    for path in paths:
        try:
            files.append(_beside_its_pictures(read_file(path, reading, is_named=True), source))
        except NoQuestionsError as error:
            reasons[path] = str(error)
            refusals += [error] if error.is_table or _TABLE.search(path.name) else []
    if refusals and not files:
        raise refusals[0]
    if any(file.path in reading.headerless for file in files):  # --header says which copy is meant
        files = [file for file in files if file.path in reading.headerless]
    _check_shards([file.path for file in files])
    wholes: dict[str, list[QuestionFile]] = {}
    for file in files:
        wholes.setdefault(_SHARD.sub("", file.path.name.lower()), []).append(file)
    stems = {whole: whole.partition(".")[0] for whole in wholes}
    are_own_tests = all(_OWN_TEST.fullmatch(stem) for stem in stems.values()) and all(f.has_text for f in files)
    if are_own_tests and len(set(stems.values())) == len(stems) > 1:
        return {stems[whole]: shards for whole, shards in wholes.items()}
    if len(wholes) > 1 and sorted(shards[0].has_answers for shards in wholes.values()) != [False, True]:
        names = listed(file.path.name for file in files)
        raise InputError(
            f"{source} has {counted(len(files), 'file')} for {name} ({names}); choose with --split {name} FILE"
        )
    # VQA's own val is what papers report on, so nothing may be fitted on it.
    is_official_val = name == "val" and any(re.search(r"mscoco_val20\d\d", file.path.name) for file in files)
    return {"test_val" if is_official_val else name: files} if files else {}


def _check_shards(paths: Sequence[Path]) -> None:
    for path in paths:
        if (shard := _SHARD.search(path.name)) and shard[2]:
            present = sum(_SHARD.sub("", other.name) == _SHARD.sub("", path.name) for other in paths)
            if present != int(shard[2]):
                raise InputError(
                    f"{path} is one of {int(shard[2])} shards, and the folder has {present}; "
                    "to read only some, name them with --split NAME FILE..."
                )


def _beside_its_pictures(file: QuestionFile, source: Path) -> QuestionFile:
    """train/metadata.csv names train/0.jpg as 0.jpg, and test/metadata.csv may have a 0.jpg of its own."""
    folder = file.path.parent
    if folder != source and file.rows and (image := file.rows[0].question.image) and (folder / image[:200]).is_file():
        prefix = folder.relative_to(source).as_posix()
        file.rows = [
            r._replace(question=r.question._replace(image=f"{prefix}/{r.question.image}")) if r.question.image else r
            for r in file.rows
        ]
    return file
