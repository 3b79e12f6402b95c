"""Finds the files of each split in a data set's folder, and reads them.

- In a folder, a file belongs to a split if its name or its folder's name plainly says `train`, `val` (or `dev`) or
  `test`. A split may have one file, a file of questions and one of answers, or shards. If the folder itself has no such
  file, its `data`, `questions`, `annotations` and `qas` folders are searched, and those named for a split.
- VQA's official val is what papers report on, so it becomes `test_val`. `eval` becomes `val` only beside a `test`.
- One file is divided by its split column, or by its sheets or keys if they are named for splits. Otherwise it is all
  `train`.
- A split column is followed inside `train.csv` too, unless you give `--column split=`. It is refused if it sends rows
  to a split that has a file of its own.

Implementation:

A file belongs to a split if its name or its folder's name says so, as in `val_questions.json` or `train/0.parquet`.
Whether it holds questions is decided by its content. A split may be spread over shards, which are files such as
`train-00001-of-00004.parquet`, and may have its questions in one file and their answers in another. A table of images
is a file that gives the file name for each image id.
"""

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

SplitFiles = dict[str | None, list[QuestionFile]]  # under None are the files that no name gives to one split
ReadFile = Callable[[Path, bool], QuestionFile]  # `read_question_file`, which takes a path and `is_one_split`
_Rejections = dict[Path, NoQuestionsError]  # the files that turned out to hold no questions

_TABLE_NAME = re.compile(r"\.(json|jsonl|ndjson|csv|tsv|xlsx|xlsm|xls|parquet|arrow)(\.gz)?$|\.gzip$", re.I)
_POSSIBLE_TABLE_NAME = re.compile(r"\.(txt|pkl|pickle)(\.gz)?$|imdb.*\.npy$", re.I)  # these often hold other things
_SHARD_MARK = re.compile(
    r"[-_]?\d+-of-(?P<total>\d+)(?:-[0-9a-f]{8,})?"  # train-00001-of-00004.parquet, perhaps with a hash
    r"|^(?:part[-_]?)?\d+(?=\.)"  # 0001.parquet, part-1.csv
    r"|[-_](?:part|shard)[-_]?\d+"  # train_part1.json
)
_TEST_SET_STEM = re.compile(r"test([-_](?!q|an)[a-z0-9]+)?")  # test_ood, but not test_questions or test_annotations
_SHARED_IMAGE_TABLE = re.compile(r"(all[-_])?images\.json", re.I)  # one table of images for every split
_DATA_FOLDERS = ("data", "questions", "annotations", "qas")
_MAX_ARRAYS_LISTED = 10  # more array files than this are taken for image features


def discover(source: Path, given: Mapping[str, Sequence[Path]], read: ReadFile) -> tuple[SplitFiles, list[str]]:
    """Read the files of each split in `source`.

    Args:
        source: A data set's folder, or a single file.
        given: The files that the user named with --split, by split. Those splits and those files are left out here.
        read: Reads one file.

    Returns:
        The files by split, and a note on those that were not used.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if source.is_file():
        return {None: [read(source, False)]}, []

    all_paths = _candidate_files(source)
    paths_by_split = _group_by_split(all_paths, source)
    given_paths = {path.resolve() for paths in given.values() for path in paths}
    free_paths = dict.fromkeys(path for path in all_paths if path.resolve() not in given_paths)  # an ordered set
    shared_image_tables = [path for path in free_paths if _SHARED_IMAGE_TABLE.fullmatch(path.name)]

    found: SplitFiles = {}
    rejections: _Rejections = {}
    for name, paths in paths_by_split.items():
        if name not in given:
            own_paths = [path for path in paths if path in free_paths]
            files, rejected = _read_candidates(own_paths + shared_image_tables, read)
            found |= _assign_to_splits(name, files, source)
            rejections |= rejected

    tables = [path for path in free_paths if _TABLE_NAME.search(path.name)]
    is_one_table = len({_without_shard_mark(path.name) for path in tables}) == 1
    if not paths_by_split and is_one_table:
        _check_all_shards_present(tables)
        found[None] = [read(path, False) for path in tables]
    if not found and given.keys().isdisjoint(paths_by_split):
        raise _nothing_found_error(source, all_paths, rejections)

    used_paths = {file.path.resolve() for files in found.values() for file in files}
    unused_paths = [path for path in free_paths if path.resolve() not in used_paths]
    return found, _note_on_unused(unused_paths, source, rejections)


def _candidate_files(source: Path) -> list[Path]:
    """Return the files in `source`. If none is named for a split, add those of the subfolders that may hold data."""
    paths = _files_in(source)
    if not _group_by_split(paths, source):  # Hugging Face and others keep them one or two folders down
        for folder in _data_folders(source):
            paths += _files_in(folder)
    return paths


def _files_in(folder: Path) -> list[Path]:
    """Return the files directly in `folder`, without hidden ones and Office's ~ lock files."""
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith((".", "~")))


def _data_folders(folder: Path, depth: int = 2) -> list[Path]:
    """Return the subfolders that are named like `data` or for a split, looking `depth` levels into the former."""
    subfolders = sorted(path for path in folder.iterdir() if path.is_dir())
    containers = [path for path in subfolders if path.name.lower() in _DATA_FOLDERS]
    folders = list(containers)
    if depth > 1:
        for container in containers:
            folders += _data_folders(container, depth - 1)
    return folders + [path for path in subfolders if standard_split(path.name)]


def _group_by_split(paths: Sequence[Path], source: Path) -> dict[str, list[Path]]:
    """Return the files that may hold a split's questions, by that split. A folder's name overrules the file's."""
    by_split: dict[str, list[Path]] = {}
    for path in paths:
        if _TABLE_NAME.search(path.name):
            split = split_in_file_name(path.name)
        elif _POSSIBLE_TABLE_NAME.search(path.name):
            split = split_in_file_name(path.name)
            if split is None:  # lying in a split's folder is not enough for such a file
                continue
        else:
            continue
        if path.parent != source:
            split = standard_split(path.parent.name) or split
        if split:
            by_split.setdefault(split, []).append(path)
    return in_split_order(by_split)


def _read_candidates(paths: list[Path], read: ReadFile) -> tuple[list[QuestionFile], _Rejections]:
    """Read the files that are named for one split, and set apart those that hold no questions.

    Beside a file of questions, another file may hold anything. But if none holds questions, a table among them was
    probably meant to, and its error is raised.
    """
    files = []
    rejections = {}
    for path in paths:
        try:
            files.append(read(path, True))
        except NoQuestionsError as error:
            rejections[path] = error.with_traceback(None)  # the traceback would keep the file's content in memory
    if not any(file.roles for file in files):
        for path, rejection in rejections.items():
            if rejection.is_table or _TABLE_NAME.search(path.name):
                raise rejection
    # A data set may come both with and without headers. By giving --header, the user says which copy is meant.
    if any(file.headerless for file in files):
        files = [file for file in files if file.headerless or not file.roles]
    return files, rejections


def _assign_to_splits(name: str, files: list[QuestionFile], source: Path) -> SplitFiles:
    """Return the files that are named for the split `name`, by the split that they really are.

    They may be its shards, or its questions and their answers. Files such as test_id.csv and test_ood.csv become
    separate splits. Any table of images goes with each split.
    """
    image_tables = [file for file in files if file.image_files and not file.roles]
    files = [_with_images_beside_file(file, source) for file in files if file.roles]
    if not files:
        return {}
    _check_all_shards_present([file.path for file in files])
    tables: dict[str, list[QuestionFile]] = {}  # the shards of each table, by the file name that they share
    for file in files:
        tables.setdefault(_without_shard_mark(file.path.name.lower()), []).append(file)

    if len(tables) > 1:
        by_stem = {file_name.partition(".")[0]: shards for file_name, shards in tables.items()}
        are_named_as_test_sets = len(by_stem) == len(tables) and all(map(_TEST_SET_STEM.fullmatch, by_stem))
        if are_named_as_test_sets and all(file.has_text for file in files):
            return {stem: shards + image_tables for stem, shards in by_stem.items()}
        are_questions_and_answers = sorted(shards[0].has_answers for shards in tables.values()) == [False, True]
        if not are_questions_and_answers:
            names = format_list(file.path.name for file in files)
            raise InputError(
                f"{source} has {format_count(len(files), 'file')} for {name} ({names}); choose with --split {name} FILE"
            )
    # VQA's own val is what papers report on, so nothing may be fitted on it.
    if name == "val" and any(re.search(r"mscoco_val20\d\d", file.path.name) for file in files):
        name = "test_val"
    return {name: files + image_tables}


def _without_shard_mark(file_name: str) -> str:
    """Return the name that all shards of one table share."""
    return _SHARD_MARK.sub("", file_name)


def _check_all_shards_present(paths: Sequence[Path]) -> None:
    """Refuse shards such as train-00001-of-00004 unless all of them are there."""
    counts = Counter(_without_shard_mark(path.name) for path in paths)
    for path in paths:
        mark = _SHARD_MARK.search(path.name)
        if not mark or not mark["total"]:
            continue
        total = int(mark["total"])
        present = counts[_without_shard_mark(path.name)]
        if present != total:
            raise InputError(
                f"{path} is one of {total} shards, and the folder has {present}; "
                "to read only some, name them with --split NAME FILE..."
            )


def _with_images_beside_file(file: QuestionFile, source: Path) -> QuestionFile:
    """Return `file` with its folder put before each image's name, if its first image lies in that folder.

    train/metadata.csv calls train/0.jpg just 0.jpg, and test/metadata.csv may have a 0.jpg of its own.
    """
    folder = file.path.parent
    if folder == source or not file.rows:
        return file
    first_image = file.rows.image[0][:200]  # the system refuses to look up a very long name
    if not first_image or not (folder / first_image).is_file():
        return file
    prefix = folder.relative_to(source).as_posix()
    images = file.rows.image.map(lambda image: f"{prefix}/{image}" if image else "")
    return file._replace(rows=file.rows.replace(image=images))


def _nothing_found_error(source: Path, paths: Sequence[Path], rejections: _Rejections) -> InputError:
    """Return the error for a folder with these `paths`, in which no questions were found."""
    if rejections:
        return next(iter(rejections.values()))
    message = f"no file in {source} is named for train, val or test"
    if paths:
        message += f" (it has {format_list(path.name for path in paths)})"
    return InputError(f"{message}; give one file as SOURCE, or name them with --split NAME FILE")


def _note_on_unused(paths: Sequence[Path], source: Path, rejected: Collection[Path]) -> list[str]:
    """Return a note that lists the unused files, apart from images, their features and fastvqa's own lock file."""
    suffix_counts = Counter(path.suffix.lower() for path in paths)
    feature_suffixes = [suffix for suffix in ARRAY_SUFFIXES if suffix_counts[suffix] > _MAX_ARRAYS_LISTED]
    unlisted_suffixes = {LOCK_SUFFIX, *IMAGE_SUFFIXES, *feature_suffixes}
    names = []
    for path in paths:
        if path.suffix.lower() in unlisted_suffixes:
            continue
        name = str(path.relative_to(source))
        if path in rejected:
            name += " (no questions found)"
        names.append(name)
    if not names:
        return []
    return [f"not used: {format_list(names, 100)}"]
