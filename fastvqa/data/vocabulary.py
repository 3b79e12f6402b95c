"""The words, answers and question types that a model knows. All come from the training questions alone."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvqa.data.answers import MIN_CROWD_SIZE, canonical_answer, soft_targets
from fastvqa.data.batch import NO_LABEL
from fastvqa.data.common_parts import common_parts
from fastvqa.data.question import Question, words_of
from fastvqa.data.question_types import openings_of, type_of
from fastvqa.utils.errors import InputError

MAX_CLASSES = 100_000
MAX_TYPES = 1000
NO_CHOICE, UNKNOWN_CHOICE = -1, -2


def answer_spellings(questions: Sequence[Question], min_count: int) -> list[str]:
    """Answers that lead in at least `min_count` questions, commonest first, each in its commonest spelling."""
    official = any(q.official for q in questions)
    leading: Counter[str] = Counter()
    for q in questions:
        if q.consensus is not None:
            leading[canonical_answer(q.consensus, official)] += 1
        elif len(q.answers) == 1:
            leading[canonical_answer(q.answers[0], official)] += 1
        elif q.answers:
            scores = soft_targets(q.answers, official)
            # One or two annotators' answers are all right, and so they all count.
            leading.update(list(scores) if q.alternatives or len(q.answers) < MIN_CROWD_SIZE else list(scores)[:1])
    spelling: dict[str, str] = {}
    for answer, _ in Counter(answer.strip() for q in questions for answer in q.answers).most_common():
        spelling.setdefault(canonical_answer(answer, official), answer)
    kept = sorted((-count, answer) for answer, count in leading.items() if count >= min_count)
    return [spelling.get(answer, answer) for _, answer in kept]


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]
    answers: list[str]
    types: list[str]
    openings: list[str]  # the opening words by which a question with no known type is given one
    official: bool  # whether answers are the same after the VQA challenge's normalisation

    @classmethod
    def build(
        cls, questions: Sequence[Question], openings: list[str], min_count: int, min_groups: int = 1
    ) -> "Vocabulary":
        """Keeps the answers of `min_count` questions, and the words, types and openings of `min_groups` groups."""
        answers = answer_spellings(questions, min_count)
        if len(answers) < 2:
            advice = f" that lead in {min_count} questions; lower --min-answer-count" if min_count > 1 else ""
            raise InputError(f"training needs two different answers, and the train split has {len(answers)}{advice}")
        if len(answers) > MAX_CLASSES:
            raise InputError(f"{len(answers):,} answers is past the limit of {MAX_CLASSES:,}; raise --min-answer-count")
        types = sorted({q.type for q in questions})
        if len(types) > MAX_TYPES:
            raise InputError(f"the train split has {len(types):,} question types, past the limit of {MAX_TYPES:,}")
        words = sorted(common_parts(questions, words_of, min_groups))
        if min_groups > 1:
            if not words:
                raise InputError(
                    f"no word occurs in the training questions of {min_groups} groups of related images, so the "
                    "model would know none. Add data, or give --min-word-groups 1 if every word may be shared"
                )
            types = sorted(common_parts(questions, lambda name: [name], min_groups, field="type"))
            openings = sorted(common_parts(questions, openings_of, min_groups).intersection(openings))
        return cls(words, answers, types, openings, any(q.official for q in questions))

    def checksum(self) -> int:
        return zlib.crc32("\n".join([*self.words, *self.answers, *self.types]).encode())

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {canonical_answer(answer, self.official): index for index, answer in enumerate(self.answers)}

    def targets(self, questions: Sequence[Question]) -> tuple[Tensor, Tensor]:
        """Classes [N, A], the best first, and their scores. Answers outside the vocabulary are left out."""
        classes = self._classes
        worth = (soft_targets(q.answers, self.official, q.alternatives) for q in questions)
        rows = [[(classes[a], score) for a, score in scores.items() if a in classes] for scores in worth]
        shape = len(rows), max(1, *map(len, rows))
        target, scores = np.full(shape, NO_LABEL), np.zeros(shape, dtype=np.float32)
        for index, row in enumerate(rows):
            if row:
                target[index, : len(row)], scores[index, : len(row)] = zip(*row, strict=True)
        return torch.from_numpy(target), torch.from_numpy(scores)

    def choices(self, questions: Sequence[Question]) -> Tensor:
        """[N, K]: the class of each distinct choice, or UNKNOWN_CHOICE. NO_CHOICE pads."""
        rows = [self._offered(q) if q.choices else [] for q in questions]
        classes = np.full((len(rows), max(map(len, rows), default=0)), NO_CHOICE)
        for index, row in enumerate(rows):
            if row:
                classes[index, : len(row)] = [self._classes.get(answer, UNKNOWN_CHOICE) for answer, _ in row]
        return torch.from_numpy(classes)

    def _offered(self, question: Question) -> list[tuple[str, str]]:
        """Each choice's identity and text, shuffled by a hash: a file may always list the right one first."""
        distinct = {canonical_answer(text, self.official): text for text in reversed(question.choices)}
        return sorted(
            distinct.items(), key=lambda pair: hashlib.sha256(ascii((question.text, pair[0])).encode()).digest()
        )

    def answer(self, question: Question, column: int) -> str:
        """What a column of the scores stands for: a class or, after the classes, one of the question's `choices`."""
        count = len(self.answers)
        return self.answers[column] if column < count else self._offered(question)[column - count][1]

    def answers_to(self, questions: Sequence[Question], columns: Tensor | NDArray[np.int64]) -> list[str]:
        return [self.answer(q, column) for q, column in zip(questions, columns.tolist(), strict=True)]

    def type_indices(self, questions: Sequence[Question]) -> Tensor:
        """Each question's type. One past the last stands for a type that too few groups had in training."""
        known, openings = {name: index for index, name in enumerate(self.types)}, set(self.openings)
        names = (q.type if q.type in known else type_of(q.text, openings) for q in questions)
        return torch.tensor([known.get(name, len(known)) for name in names])

    def counts(self, questions: Sequence[Question]) -> Tensor:
        """[types + 1, C]: how many annotators gave each answer to each type of question."""
        counts = np.zeros((len(self.types) + 1, len(self.answers)), dtype=np.float32)
        groups = self.type_indices(questions).tolist()
        pairs = Counter((group, answer) for group, q in zip(groups, questions, strict=True) for answer in q.answers)
        for (group, answer), count in pairs.items():
            if (index := self._classes.get(canonical_answer(answer, self.official))) is not None:
                counts[group, index] += count
        return torch.from_numpy(counts)

    def have_rare_answers(self, questions: Sequence[Question], counts: Tensor) -> NDArray[np.bool_]:
        """Whether each one's best answer was rarer in training than the mean answer of its type, or never occurred."""
        group, best = self.type_indices(questions), self.targets(questions)[0][:, 0]
        counts = torch.cat([counts[:-1], counts.sum(0, keepdim=True)])  # an unknown type is held to all of training
        mean = counts.sum(1) / (counts > 0).sum(1).clamp_min(1)
        return ((best == NO_LABEL) | (counts[group, best.clamp_min(0)] < mean[group])).numpy()
