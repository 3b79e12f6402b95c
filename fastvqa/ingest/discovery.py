"""Finds the files of each split in a data set's folder."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from fastvqa.ingest.names import ARRAY_SUFFIXES, IMAGE_SUFFIXES
from fastvqa.ingest.question_files import QuestionFile
from fastvqa.ingest.reading import NoQuestionsError, format_count, format_list
from fastvqa.ingest.split_names import in_split_order, split_in_file_name, standard_split
from fastvqa.utils.errors import InputError
from fastvqa.utils.outputs import LOCK_SUFFIX

_TABLE = re.compile(r"\.(json|jsonl|ndjson|csv|tsv|xlsx|xlsm|xls|parquet|arrow)(\.gz)?$|\.gzip$", re.I)
_MAYBE_TABLE = re.compile(r"\.(txt|pkl|pickle)(\.gz)?$|imdb.*\.npy$", re.I)
_SHARD = re.compile(r"[-_]?(\d+)-of-(\d+)(?:-[0-9a-f]{8,})?|^(?:part[-_]?)?\d+(?=\.)|[-_](?:part|shard)[-_]?\d+")
_OWN_TEST = re.compile(r"test([-_](?!q|an)[a-z0-9]+)?")  # test_ood, but not test_questions or test_annotations
_ALL_PICTURES = re.compile(r"(all[-_])?images\.json", re.I)  # a table of them for every split
SplitFiles = dict[str | None, list[QuestionFile]]  # under None, the files that divide themselves
ReadFile = Callable[[Path, bool], QuestionFile]  # `read_file`, with its options


def discover(source: Path, given: Mapping[str, Sequence[Path]], read: ReadFile) -> tuple[SplitFiles, list[str]]:
    """Without the splits and files `given` by --split, and with a note on the files that were not used."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if source.is_file():
        return {None: [read(source, False)]}, []
    everything = _files_in(source)
    if not _by_split(everything, source):  # Hugging Face and others keep them one or two folders down
        everything += [path for folder in _split_folders(source) for path in _files_in(folder)]
    named = _by_split(everything, source)
    taken = {path.resolve() for paths in given.values() for path in paths}
    free = dict.fromkeys(path for path in everything if path.resolve() not in taken)
    refusals: dict[Path, NoQuestionsError] = {}
    found: SplitFiles = {}
    shared = [path for path in free if _ALL_PICTURES.fullmatch(path.name)]
    for name, paths in named.items():
        if name not in given:
            files, refused = _with_questions([path for path in (*paths, *shared) if path in free], read)
            pictures = [file for file in files if file.picture_names and not file.roles]
            asking = [_beside_its_pictures(file, source) for file in files if file.roles]
            found |= {split: own + pictures for split, own in _as_splits(name, asking, source).items()}
            refusals |= refused
    tables = [path for path in free if _TABLE.search(path.name)]
    if not named and len({_SHARD.sub("", path.name) for path in tables}) == 1:
        _check_shards(tables)
        found[None] = [read(path, False) for path in tables]
    if not found and given.keys().isdisjoint(named):
        if refusals:
            raise next(iter(refusals.values()))
        raise InputError(
            f"no file in {source} is named for train, val or test"
            + (f" (it has {format_list(path.name for path in everything)})" if everything else "")
            + "; give one file as SOURCE, or name them with --split NAME FILE"
        )
    used = {file.path.resolve() for files in found.values() for file in files}
    return found, _note_on_unused([path for path in free if path.resolve() not in used], source, refusals)


def _note_on_unused(paths: Sequence[Path], source: Path, refused: Collection[Path]) -> list[str]:
    """Without our own lock, the pictures, or the many arrays of features, that may lie beside the questions."""
    counts = Counter(path.suffix.lower() for path in paths)
    left_out = {LOCK_SUFFIX, *IMAGE_SUFFIXES, *(suffix for suffix in ARRAY_SUFFIXES if counts[suffix] > 10)}
    names = [
        f"{path.relative_to(source)}{' (no questions found)' if path in refused else ''}"
        for path in paths
        if path.suffix.lower() not in left_out
    ]
    return [f"not used: {format_list(names, 100)}"] if names else []


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] not in ".~")


def _split_folders(folder: Path, depth: int = 2) -> list[Path]:
    inside = sorted(path for path in folder.iterdir() if path.is_dir())
    holders = [path for path in inside if path.name.lower() in ("data", "questions", "annotations", "qas")]
    deeper = [path for holder in holders for path in _split_folders(holder, depth - 1)] if depth > 1 else []
    return [*holders, *deeper, *(path for path in inside if standard_split(path.name))]


def _by_split(paths: Sequence[Path], source: Path) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {}
    for path in paths:
        by_folder = None if path.parent == source else standard_split(path.parent.name)
        is_table = _TABLE.search(path.name) or (_MAYBE_TABLE.search(path.name) and split_in_file_name(path.name))
        if is_table and (name := by_folder or split_in_file_name(path.name)):
            named.setdefault(name, []).append(path)
    return in_split_order(named)


def _with_questions(paths: list[Path], read: ReadFile) -> tuple[list[QuestionFile], dict[Path, NoQuestionsError]]:
    """A file is known to hold questions by its content. One that lies beside such a file may hold anything."""
    files, refusals = [], {}
    for path in paths:
        try:
            files.append(read(path, True))
        except NoQuestionsError as error:
            refusals[path] = error.with_traceback(None)  # which would keep the file's content in memory
    for path, refusal in refusals.items():
        if not any(file.roles for file in files) and (refusal.is_table or _TABLE.search(path.name)):
            raise refusal
    has_copy = any(file.headerless for file in files)  # --header says which copy is meant
    return [file for file in files if file.headerless or not has_copy or not file.roles], refusals


def _as_splits(name: str, files: list[QuestionFile], source: Path) -> SplitFiles:
    """Files that are all named for one split: its shards, its questions and their answers, or several tests."""
    _check_shards([file.path for file in files])
    by_name: dict[str, list[QuestionFile]] = {}
    for file in files:
        by_name.setdefault(_SHARD.sub("", file.path.name.lower()), []).append(file)
    stems = {shared: shared.partition(".")[0] for shared in by_name}
    are_own_tests = all(_OWN_TEST.fullmatch(stem) for stem in stems.values()) and all(f.has_text for f in files)
    if are_own_tests and len(set(stems.values())) == len(stems) > 1:
        return {stems[shared]: shards for shared, shards in by_name.items()}
    if len(by_name) > 1 and sorted(shards[0].has_answers for shards in by_name.values()) != [False, True]:
        names = format_list(file.path.name for file in files)
        raise InputError(
            f"{source} has {format_count(len(files), 'file')} for {name} ({names}); choose with --split {name} FILE"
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
        rows = [r.with_question(image=f"{prefix}/{r.question.image}") if r.question.image else r for r in file.rows]
        return file._replace(rows=rows)
    return file
