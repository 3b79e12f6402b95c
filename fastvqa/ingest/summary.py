"""What `prepare` tells the user about the folder that it made."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastvqa.data.answers import canonical_answer
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.groups import split_by_group
from fastvqa.data.overlap import Overlap, QuestionHashes
from fastvqa.data.question import Question, count_truncated
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import answer_spellings
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.names import canonical_spellings
from fastvqa.ingest.reading import format_count
from fastvqa.ingest.splits import Splits

_SEPARATORS = (", ", "; ", "|", "#", ";", ",")


class SplitSummary(NamedTuple):
    questions: int
    images: int
    answered: bool
    answerable: float | None  # the share that has a reference in the default vocabulary
    overlap: Overlap | None  # with train


@dataclass(frozen=True)
class Summary:
    path: Path
    splits: dict[str, SplitSummary]
    samples: list[tuple[str, Question]]  # each with its split
    read: list[str]  # how the files were read
    notes: list[str]  # what training will make of them

    def __fspath__(self) -> str:
        return str(self.path)


def summarise(
    path: Path,
    splits: Splits,
    store: FeatureStore | None,
    encoder: EncoderConfig | None,
    reading_notes: list[str],
    group_notes: list[str],
) -> Summary:
    """The vocabulary here is the one that training builds under its default settings."""
    notes: list[str] = []
    train, classes = splits.get("train", []), set()
    identities = {
        name: QuestionHashes.of(questions, store) for name, questions in splits.items() if train and len(splits) > 1
    }
    shared = {name: Overlap.of(split, identities["train"]) for name, split in identities.items() if name != "train"}
    official = any(q.official for q in train)
    if train and train[0].answers:
        settings = resolve({}, len(train))
        if "val" not in splits:
            train = split_by_group(train, settings.holdout)[1] or train
            notes.append(f"There is no val, so training holds out {settings.holdout:.0%} of the training clusters.")
        answers = answer_spellings(train, settings.min_answer_count)
        classes = {canonical_answer(answer, official) for answer in answers}
        types = format_count(len({q.type for q in train}), "question type")
        notes.append(f"Vocabulary under the {settings.preset} preset: {format_count(len(classes), 'answer')}, {types}.")
        notes += _lists_among(answers) + _choices_outside(splits, classes, official)
        cut = count_truncated((q for questions in splits.values() for q in questions), settings.max_words)
        notes.append(
            f"Questions cut short at that preset's {settings.max_words} words: {cut:,}."
            + (" Training keeps more with --max-words." if cut else "")
        )
    notes += [f"{name} shares {overlap} with train." for name, overlap in shared.items()] + group_notes
    if store and encoder:
        fewest, most = store.counts.min(), store.counts.max()
        regions = f"{fewest}" if fewest == most else f"{fewest} to {most}"
        boxes = "" if store.has_boxes() else ", without boxes"
        precision = f", in {encoder.precision}" if encoder.is_model else ""
        notes.append(
            f"Features ({encoder.name}{precision}): {len(store.counts):,} images, "
            f"{regions} regions of width {store.width}{boxes}."
        )
    rows = {}
    for name, questions in splits.items():
        answered, answerable = bool(questions[0].answers), None
        if classes and answered:
            references = Counter(q.answers for q in questions).items()
            known = sum(
                count for own, count in references if any(canonical_answer(a, official) in classes for a in own)
            )
            answerable = known / len(questions)
        names = {q.image for q in questions} - {""}
        images = len(names if store else set(canonical_spellings(names).values()))
        rows[name] = SplitSummary(len(questions), images, answered, answerable, shared.get(name))
    return Summary(path, rows, _samples(splits), reading_notes, notes)


def _choices_outside(splits: Splits, classes: set[str], official: bool) -> list[str]:
    notes = []
    for name, questions in splits.items():
        if choices := [choice for q in questions for choice in q.choices]:
            outside = sum(canonical_answer(choice, official) not in classes for choice in choices)
            notes.append(f"{name}: {outside:,} of its {len(choices):,} choices lie outside the vocabulary.")
    return notes


def _lists_among(answers: list[str]) -> list[str]:
    for separator in _SEPARATORS:
        lists = [answer for answer in answers if separator in answer.strip(separator)]
        if 5 * len(lists) > len(answers):
            return [
                f"{len(lists):,} of the {len(answers):,} answers look like lists, such as {lists[0]!r}, and each is "
                f"one class. If they are several answers, use --answer-separator '{separator.strip()}'."
            ]
    return []


def _samples(splits: Splits) -> list[tuple[str, Question]]:
    """Three rows: the first of each split, where a header taken for a question would show, and then later ones."""
    places = [(name, int(share * (len(rows) - 1))) for share in (0, 1, 0.5) for name, rows in splits.items()]
    return [(name, splits[name][index]) for name, index in list(dict.fromkeys(places))[:3]]
