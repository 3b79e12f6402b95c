"""Builds a folder of prepared data from a user's files.

The folder is built as a draft beside its final place, so that it appears whole or not at all.

A group is a set of questions that must stay on the same side of any split, because their images are the same, are
nearly the same, or show the same patient. An embedded image is one that is stored inside a file of questions.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.folder import MANIFEST, write_folder
from fastvqa.data.groups import split_by_group
from fastvqa.data.question_types import with_types
from fastvqa.data.questions import Questions
from fastvqa.data.store import EMBEDDED_IMAGES, FeatureStore
from fastvqa.ingest.extraction import ORIGIN_FILE, extract_features, holds_features, remove_features
from fastvqa.ingest.image_keys import distinct_images, match_images, rows_with_faults, with_image_keys
from fastvqa.ingest.image_resolver import ImageResolver
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import garbage_collector_paused, skip_or_refuse
from fastvqa.ingest.split_names import in_split_order
from fastvqa.ingest.splits import Splits, read_splits
from fastvqa.ingest.summary import Summary, summarise
from fastvqa.reliability.leakage.grouping import describe_groups, find_groups
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import remove
from fastvqa.utils.outputs import atomic_directory


def write_prepared_data(
    out: Path,
    source: Path | None,
    given_splits: Mapping[str, Sequence[Path]],
    *,
    options: ReadOptions,
    resolver: ImageResolver | None,
    val_from: str | None,
    near_copies: bool,
) -> Summary:
    """Read the questions, store their images' features, find the groups, and write the folder.

    Args:
        out: The folder to make.
        source: A data set's folder, or one file of questions.
        given_splits: The files of each split that the user named with --split.
        options: How to read those files.
        resolver: Chooses where the features come from. None prepares the questions alone.
        val_from: A split, half of whose groups become val.
        near_copies: Whether images that are nearly the same belong to one group.
    """
    with garbage_collector_paused() as resume_collector, _draft_of(out) as draft, resolver or nullcontext():
        embedded_folder = resolver.embedded_folder(draft) if resolver else None
        splits, notes, columns = read_splits(source, given_splits, options, embedded_folder)
        if val_from:  # before the slow work on images
            _check_val_from(val_from, splits)

        if resolver:
            resume_collector()  # unlike reading questions, decoding images does leave garbage
            splits, encoder = _store_features(draft, splits, resolver, columns, options.skip_bad_rows, notes)
            store = FeatureStore.open(draft)
        else:
            remove_features(draft)
            splits = with_image_keys(splits, None)
            encoder = None
            store = None

        to_group = list(splits.values())
        if store and "group" not in options.chosen_columns and any(entry.group for entry in store.entries):
            # A question has only one `group`, and its DICOM patient replaces the one that a column gave. Both must
            # keep images together, so `find_groups` gets every question twice: before and after the replacement.
            splits = {name: _with_dicom_patients(questions, store) for name, questions in splits.items()}
            to_group += splits.values()
        groups = find_groups(Questions.concatenate(to_group), store, near_copies, approximate=True)
        splits = {name: groups.apply(questions) for name, questions in splits.items()}

        if val_from:
            splits = _with_val_from(val_from, splits)
            notes.append(f"val: taken from {val_from}, which gave it half of its groups of related images")
        splits, question_openings = with_types(splits)  # an opening such as "how many" serves as a question's type
        splits = write_folder(draft, splits, question_openings, encoder, groups.near, groups.lookalikes)
        return summarise(out, splits, store, encoder, reading_notes=notes, group_notes=describe_groups(groups, splits))


def _store_features(
    draft: Path, splits: Splits, resolver: ImageResolver, columns: list[str], skip_bad_rows: bool, notes: list[str]
) -> tuple[Splits, EncoderConfig]:
    """Write the features of the questions' images to `draft`, and add what the user should be told to `notes`.

    Returns:
        The questions with their images' keys in the store, and the config of what made the features. With
        `skip_bad_rows`, the questions whose image is missing or unreadable are left out.
    """
    source = resolver.resolve(Questions.concatenate(list(splits.values())), draft)
    if source is None:
        raise InputError("the questions' files hold no images, so give --images, --features or --no-images")
    matches = match_images(splits, source, columns, skip_bad_rows)
    splits = with_image_keys(splits, matches.keys)
    encoder = extract_features(draft, source, sorted(distinct_images(splits)))
    notes += matches.notes + source.notes

    if unreadable := source.unreadable:
        bad_rows = rows_with_faults(splits, unreadable)
        splits = {name: questions[~questions.image.is_in(unreadable)] for name, questions in splits.items()}
        notes += skip_or_refuse(bad_rows, skip_bad_rows, any_left=all(splits.values()))
        remove(*[draft / EMBEDDED_IMAGES / key for key in unreadable if key in source.embedded_keys])
    return splits, encoder


def _with_dicom_patients(questions: Questions, store: FeatureStore) -> Questions:
    """Return the questions with the patient that their image's DICOM file names, where it names one, as their group."""
    patients = questions.image.map(lambda key: store.entries[store.rows[key]].group)
    return questions.replace(group=patients.where(patients.is_truthy(), questions.group))


def _check_val_from(name: str, splits: Splits) -> None:
    """Refuse --val-from unless there is no val yet, and the split `name` exists and has answers."""
    if "val" in splits or name not in splits:
        raise InputError(f"--val-from needs a split {name!r} and no val, and the splits are {', '.join(splits)}")
    if not splits[name].is_labelled:
        raise InputError(f"--val-from {name} needs answers, and that split has none")


def _with_val_from(name: str, splits: Splits) -> Splits:
    """Return `splits` with half of the groups of the split `name` moved to val."""
    val, rest = split_by_group(splits[name], 0.5)
    if not rest:
        raise InputError(f"--val-from {name} needs at least two unrelated images there")
    return in_split_order(splits | {"val": val, name: rest})


@contextmanager
def _draft_of(out: Path) -> Iterator[Path]:
    """Yield a draft folder that becomes `out` on success. After a failure, it is kept if it holds any features."""
    with atomic_directory(out, is_worth_keeping=holds_features, manifest=MANIFEST) as draft:
        remove(*draft.glob("*.split.*"))  # an earlier attempt may have had other splits
        try:
            yield draft
        except BaseException:
            if holds_features(draft):
                log(f"the features made so far are kept in {draft}; the same command goes on from there")
            raise
    remove(out / ORIGIN_FILE)  # it only tells a later attempt which of a draft's features are still valid
