"""What a scored split shares with train, and so what its accuracy may owe to memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore


class Overlap(NamedTuple):
    images: int  # of the split's images, those that are in train
    of_images: int
    questions: int  # of its questions, those that train asks in the same words about the same image
    of_questions: int

    def __str__(self) -> str:
        questions = f"{self.questions:,} of its {self.of_questions:,} questions"
        return f"{self.images:,} of its {self.of_images:,} images and {questions}" if self.of_images else questions


def overlaps(
    train: Sequence[Question], splits: Mapping[str, Sequence[Question]], store: FeatureStore | None
) -> dict[str, Overlap]:
    """An image under a second name is known by its features."""
    original = store.duplicates() if store else {}

    def image(question: Question) -> str:
        return original.get(question.image, question.image) if store else question.cut_key or question.image

    def asked(question: Question) -> tuple[str, str]:
        return image(question), " ".join(question.text.casefold().split()).rstrip("?？. ")

    images, questions = set(map(image, train)), set(map(asked, train))
    counts = {}
    for name, split in splits.items():
        its_images = set(map(image, split)) - {""}
        repeated = sum(asked(question) in questions for question in split)
        counts[name] = Overlap(len(its_images & images), len(its_images), repeated, len(split))
    return counts
