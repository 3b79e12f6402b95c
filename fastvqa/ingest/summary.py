"""The summary that `prepare` returns and prints: what was read, and what training will make of it.

The vocabulary is the set of answers that a model can give. Here it is the one that training would build with its
default settings.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from fastvqa.data.answers import canonical_answer
from fastvqa.data.columns import Column
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.groups import split_by_group
from fastvqa.data.overlap import Overlap, QuestionHashes
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import answer_spellings
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.choices import alike_choices
from fastvqa.ingest.names import canonical_spellings
from fastvqa.ingest.reading import format_count, format_list

_LIST_SEPARATORS = (", ", "; ", "|", "#", ";", ",")
_SAMPLE_COUNT = 3
_FLAT_IMAGES_NAMED = 10


class SplitSummary(NamedTuple):
    """The size of one split, and how it relates to train.

    Attributes:
        questions: The number of questions.
        images: The number of different images.
        answered: Whether the questions have reference answers.
        answerable: The fraction of the questions that have a reference in the vocabulary, which bounds the accuracy.
            None if this split or train has no answers.
        overlap: The images and questions that it shares with train. None for train itself, or if there is no train.
    """

    questions: int
    images: int
    answered: bool
    answerable: float | None
    overlap: Overlap | None


@dataclass(frozen=True)
class Summary:
    """What `prepare` made. It can be used wherever the folder's path can.

    Attributes:
        path: The folder of prepared data.
        splits: The figures of each split, by name.
        samples: A few questions, each after the name of its split, by which to check that the files were read rightly.
        read: Lines that tell how the files were read: which files, which columns, and what was skipped.
        notes: Lines that tell what training will make of the data.
        flat_images: The names of the images that were read as nearly one colour.
    """

    path: Path
    splits: dict[str, SplitSummary]
    samples: list[tuple[str, Question]]
    read: list[str]
    notes: list[str]
    flat_images: list[str]

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class _Vocabulary:
    """The answers that a model could give, in canonical form."""

    answers: set[str]
    official: bool  # whether that form is the VQA challenge's

    def __contains__(self, answer: str) -> bool:
        return canonical_answer(answer, self.official) in self.answers


def summarise(
    path: Path,
    splits: Mapping[str, Questions],
    store: FeatureStore | None,
    encoder: EncoderConfig | None,
    *,
    reading_notes: list[str],
    group_notes: list[str],
) -> Summary:
    """Return the summary of the prepared data in `path`.

    Args:
        path: Its folder.
        splits: Its questions.
        store: Its features, or None if it has no images.
        encoder: What made those features.
        reading_notes: The lines on how the files were read.
        group_notes: The lines on the groups of related images.
    """
    vocabulary = None
    notes: list[str] = []
    train = splits.get("train")
    if train and train.is_labelled:
        vocabulary, notes = _preview_training(splits)
    overlaps = _overlaps_with_train(splits, store)
    notes += [f"{name} shares {overlap} with train." for name, overlap in overlaps.items()]
    notes += group_notes
    if store and encoder:
        notes.append(_describe_features(store, encoder))
    flat_images = _flat_images(splits, store)
    if flat_images:
        notes.append(
            f"{format_count(len(flat_images), 'image')} came out flat, in nearly one colour: "
            f"{format_list(flat_images, _FLAT_IMAGES_NAMED)}. If there is more to see in one, save it as an 8-bit PNG "
            "that shows it."
        )

    split_summaries = {}
    for name, questions in splits.items():
        split_summaries[name] = SplitSummary(
            questions=len(questions),
            images=_count_images(questions, store),
            answered=questions.is_labelled,
            answerable=_answerable_fraction(questions, vocabulary),
            overlap=overlaps.get(name),
        )
    return Summary(path, split_summaries, _samples(splits), read=reading_notes, notes=notes, flat_images=flat_images)


def _preview_training(splits: Mapping[str, Questions]) -> tuple[_Vocabulary, list[str]]:
    """Return the vocabulary that training would build with its default settings, and notes on what it would do."""
    train = splits["train"]
    official = train.any_official
    settings = resolve({}, len(train))
    notes = []
    if "val" not in splits:
        _, rest = split_by_group(train, settings.holdout)
        train = rest or train
        notes.append(
            f"There is no val, so training will hold out {settings.holdout:.0%} of train's groups of related images."
        )

    answers = answer_spellings(train, settings.min_answer_count)
    vocabulary = _Vocabulary({canonical_answer(answer, official) for answer in answers}, official)
    answer_count = format_count(len(vocabulary.answers), "answer")
    type_count = format_count(len(train.type.distinct()), "question type")
    notes.append(
        f"With the default settings (the {settings.preset} preset), the model will have a vocabulary of "
        f"{answer_count}, and {type_count}."
    )
    notes += _note_on_listed_answers(answers)
    notes += _notes_on_unknown_choices(splits, vocabulary)

    truncated = sum(questions.count_longer_than(settings.max_words) for questions in splits.values())
    if truncated:
        notes.append(
            f"Training will truncate {format_count(truncated, 'question')} to {settings.max_words} words. "
            "It keeps more with --max-words."
        )
    else:
        notes.append(f"No question is longer than the {settings.max_words} words that training keeps.")
    return vocabulary, notes


def _note_on_listed_answers(answers: list[str]) -> list[str]:
    """Return a warning if over a fifth of the vocabulary's answers hold the same separator, as "red, blue" does."""
    for separator in _LIST_SEPARATORS:
        lists = [answer for answer in answers if separator in answer.strip(separator)]
        if len(lists) > len(answers) / 5:
            return [
                f"{len(lists):,} of the {len(answers):,} answers look like lists, such as {lists[0]!r}, and each is "
                f"one class. If they are several answers, use --answer-separator '{separator.strip()}'."
            ]
    return []


def _notes_on_unknown_choices(splits: Mapping[str, Questions], vocabulary: _Vocabulary) -> list[str]:
    """Return a note for each split of multiple-choice questions, on the choices that a model could never give."""
    notes = []
    for name, questions in splits.items():
        choices = questions.choices.items
        if choices:
            unknown = (~choices.array(vocabulary.__contains__, bool)).sum()
            notes.append(f"{name}: {unknown:,} of its {len(choices):,} choices lie outside the vocabulary.")
            notes += _notes_on_alike_choices(name, questions, vocabulary.official)
    return notes


def _notes_on_alike_choices(name: str, questions: Questions, official: bool) -> list[str]:
    """Return a note if some questions have two choices that are one class to a model, such as "Aa" and "aa"."""
    canonical = partial(canonical_answer, official=official)
    pairs = Column.of(questions.choices).map(lambda choices: alike_choices(choices, canonical))
    found = pairs.take(pairs.is_truthy())
    if not found:
        return []
    first, second = found[0]
    return [
        f"{name}: in {format_count(len(found), 'question')}, two choices differ too little for a model to tell them "
        f"apart, such as {first!r} and {second!r}. It can only guess between the two, so reword them."
    ]


def _overlaps_with_train(splits: Mapping[str, Questions], store: FeatureStore | None) -> dict[str, Overlap]:
    """Return what each other split shares with train."""
    others = [name for name in splits if name != "train"]
    if not splits.get("train") or not others:
        return {}
    train_hashes = QuestionHashes.of(splits["train"], store)
    return {name: Overlap.of(QuestionHashes.of(splits[name], store), train_hashes) for name in others}


def _describe_features(store: FeatureStore, encoder: EncoderConfig) -> str:
    """Return a line on what made the features, and on their number and shape."""
    origin = encoder.name
    if encoder.is_model:
        origin += f", in {encoder.precision}"
    regions = str(store.counts.min())
    if store.counts.max() > store.counts.min():
        regions += f" to {store.counts.max()}"
    line = f"Features ({origin}): {len(store.counts):,} images, {regions} regions of width {store.width}"
    if not store.has_boxes():
        line += ", without boxes"
    return line + "."


def _flat_images(splits: Mapping[str, Questions], store: FeatureStore | None) -> list[str]:
    """Return the names by which the questions give their flat images."""
    if store is None:
        return []
    keys = set(compress(store.entries.column("key"), store.entries.column("flat")))
    if not keys:
        return []
    names = {}
    for questions in splits.values():
        for question in questions[questions.image.is_in(keys)]:
            names[question.image] = question.named_image or question.image
    return sorted(names.values())


def _count_images(questions: Questions, store: FeatureStore | None) -> int:
    """Return the number of different images. Without a store to tell, two spellings of a name count as one."""
    names = set(questions.image.distinct()) - {""}
    if store:
        return len(names)
    return len(set(canonical_spellings(names).values()))


def _answerable_fraction(questions: Questions, vocabulary: _Vocabulary | None) -> float | None:
    """Return the fraction of the questions that have a reference in the vocabulary. None if either has no answers."""
    if vocabulary is None or not vocabulary.answers or not questions.is_labelled:
        return None
    is_known = questions.answers.items.array(vocabulary.__contains__, bool)
    return float((questions.answers.count_where(is_known) > 0).mean())


def _samples(splits: Mapping[str, Questions]) -> list[tuple[str, Question]]:
    """Return a few questions: the first of each split, and if there is room, the last and the middle ones.

    The first is where a header that was taken for a question would show.
    """
    places = []
    for fraction in (0, 1, 0.5):
        for name, questions in splits.items():
            place = (name, int(fraction * (len(questions) - 1)))
            if place not in places:
                places.append(place)
    return [(name, splits[name][index]) for name, index in places[:_SAMPLE_COUNT]]
