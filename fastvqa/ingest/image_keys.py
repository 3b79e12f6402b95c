"""Finds each question's image in an image source, and gives the question that image's key.

A key is the name under which the source, and later the feature store, holds an image. Before matching,
`Question.image` is the name that the user's file gave. For an image that was embedded in that file, it is the image's
content hash instead, and `Question.named_image` has the name.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastvqa.data.columns import Column
from fastvqa.data.questions import Questions
from fastvqa.ingest.image_sources import ImageSource
from fastvqa.ingest.names import canonical_spellings
from fastvqa.ingest.reading import column_advice, skip_or_refuse
from fastvqa.ingest.splits import Splits
from fastvqa.utils.errors import InputError


class ImageMatches(NamedTuple):
    """Which of the questions' images a source has. Both dicts go by `Question.image`."""

    keys: dict[str, str]  # the key of each image that was found
    faults: dict[str, str]  # why each other image cannot be used
    notes: list[str]  # for the user


def match_images(splits: Splits, source: ImageSource, columns: list[str], skip_bad_rows: bool) -> ImageMatches:
    """Find the image of every question in `source`.

    An embedded image that `source` does not hold under its content hash is looked for by its name.

    Args:
        splits: The questions.
        source: Where their images or features are.
        columns: The columns of the questions' files, for error messages.
        skip_bad_rows: Whether a question without an image is only noted, and not an error.
    """
    names = _names_by_image(splits)
    advice = column_advice(columns, "image")
    if not names:
        raise InputError(f"there is no image: {advice}. For questions alone, prepare and train with --no-images")
    keys = {image: image for image in names if image in source.embedded_keys}
    names = {image: name for image, name in names.items() if image not in keys}
    distinct_names = set(names.values())

    found, causes, dropped_folders = source.match(distinct_names)
    for name in _names_of_several_images(names):
        if name in found:
            causes[name] = "is the name of several different images; leave out --features to encode them"
    tally = f"{len(causes):,} of {len(distinct_names):,} images are missing or unclear"
    faults = {"": "there is no image, though others have one"}
    for image, name in names.items():
        if name in causes:
            faults[image] = f"image {name} {causes[name]} ({tally})"
        else:
            keys[image] = found[name]

    notes = []
    if dropped_folders:
        notes.append(f"images: every name begins with {dropped_folders}/, which was left out to find them")
    every_split_has_images = not any(keys.keys().isdisjoint(split.image.distinct()) for split in splits.values())
    try:
        notes += skip_or_refuse(rows_with_faults(splits, faults), skip_bad_rows, any_left=every_split_has_images)
    except InputError as error:
        if keys:
            raise
        raise InputError(f"{error}. If the wrong column was taken for the image, {advice}") from None
    return ImageMatches(keys, faults, notes)


def given_names(questions: Questions) -> Column[str]:
    """Return the name that the user's file gave to each question's image, before the image is given its key."""
    return questions.named_image.where(questions.named_image.is_truthy(), questions.image)


def _names_by_image(splits: Splits) -> dict[str, str]:
    """Return the name of each `Question.image`. Where the questions give it several, the last one counts."""
    names: dict[str, str] = {}
    for questions in splits.values():
        images = questions.image.compact()
        last_rows = np.zeros(len(images.values), np.int64)
        np.maximum.at(last_rows, images.codes, np.arange(len(images)))
        names.update(zip(images.values, given_names(questions).take(last_rows), strict=True))
    names.pop("", None)
    return names


def distinct_images(splits: Splits) -> set[str]:
    """Return every `Question.image` that occurs."""
    return {image for questions in splits.values() for image in questions.image.distinct()}


def _names_of_several_images(names: Mapping[str, str]) -> set[str]:
    """Return the names that embedded images of different content share. `names` goes by `Question.image`."""
    seen = set()
    shared = set()
    for image, name in names.items():
        is_embedded = image != name
        if is_embedded:
            if name in seen:
                shared.add(name)
            seen.add(name)
    return shared


def rows_with_faults(splits: Splits, faults: Mapping[str, str]) -> list[str]:
    """Return a line with the split, the id and the cause for each question whose image is among `faults`.

    Questions that are not divided into splits go under the name "", which the lines leave out.
    """
    lines = []
    for name, questions in splits.items():
        prefix = f"split {name}, " if name else ""
        faulty = questions[questions.image.is_in(faults)]
        for identifier, image in zip(faulty.id, faulty.image, strict=True):
            lines.append(f"{prefix}id {identifier}: {faults[image]}")
    return lines


def with_image_keys(splits: Splits, keys: dict[str, str] | None) -> Splits:
    """Return the questions with their images' keys, and without those whose image has no key.

    Each question also gets a group name, by which it is later put in train or in val. That name comes from the user's
    files and not from the key, so that the split is the same whatever the source of the features. Two spellings of one
    image get the same name, so that the image cannot fall on both sides.

    Args:
        splits: The questions.
        keys: The key of each `Question.image`, or None for data without images.
    """
    spellings = canonical_spellings(distinct_images(splits))
    key_of = keys or {name: name for name in spellings}
    group_of_key: dict[str, str] = {}
    for name, spelling in spellings.items():
        if name in key_of:
            group_of_key.setdefault(key_of[name], spelling)

    # The stored field stays empty where the key itself names the group.
    group_of_key = {key: group for key, group in group_of_key.items() if group != key}

    def with_keys(questions: Questions) -> Questions:
        has_key = questions.image.is_in(key_of)
        if not has_key.all():
            questions = questions[has_key]
        images = questions.image.map(key_of.__getitem__)
        groups = images.map(lambda key: group_of_key.get(key, ""))
        names = given_names(questions)
        if not keys:
            names = names.where(groups.is_truthy(), questions.named_image)
        return questions.replace(image=images, named_image=names, cluster=groups)

    return {name: with_keys(questions) for name, questions in splits.items()}
