"""The words, answers and question types that a model knows. All of them come from the training questions alone.

A class is an answer's index in the vocabulary. Spellings with the same canonical answer (see `fastvqa.data.answers`)
share a class. In shapes, N is the number of questions and C of classes.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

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
NO_CHOICE = -1  # pads the result of `Vocabulary.choices`
UNKNOWN_CHOICE = -2  # stands there for a choice that is not among the answers


def answer_spellings(questions: Sequence[Question], min_count: int) -> list[str]:
    """Return the answers that are a best answer to at least `min_count` questions, the most frequent first.

    Each is given in the spelling that the references use most often.
    """
    official = any(question.official for question in questions)
    question_counts = Counter(answer for question in questions for answer in _best_answers(question, official))
    frequent = [answer for answer, count in question_counts.items() if count >= min_count]
    frequent.sort(key=lambda answer: (-question_counts[answer], answer))

    spelling_counts = Counter(answer.strip() for question in questions for answer in question.answers)
    usual_spelling: dict[str, str] = {}
    for spelling, _ in spelling_counts.most_common():
        usual_spelling.setdefault(canonical_answer(spelling, official), spelling)
    return [usual_spelling.get(answer, answer) for answer in frequent]


def _best_answers(question: Question, official: bool) -> list[str]:
    """Return the canonical answers for which a question counts: its consensus, or else its most frequent reference.

    Where every reference is right in full, as with alternatives or only a few annotators, they all count.
    """
    if question.consensus is not None:
        return [canonical_answer(question.consensus, official)]
    if len(question.answers) == 1:  # the usual case, which needs no counting
        return [canonical_answer(question.answers[0], official)]
    by_frequency = list(soft_targets(question.answers, official))
    if question.alternatives or len(question.answers) < MIN_CROWD_SIZE:
        return by_frequency
    return by_frequency[:1]


def _check_answer_count(count: int, min_count: int) -> None:
    """Refuse a vocabulary with too few answers to train on, or too many."""
    if count < 2:
        message = f"training needs two different answers, and the train split has {count}"
        if min_count > 1:
            message += f" that are the best answer to {min_count} questions; lower --min-answer-count"
        raise InputError(message)
    if count > MAX_CLASSES:
        raise InputError(f"{count:,} answers is past the limit of {MAX_CLASSES:,}; raise --min-answer-count")


class _Choice(NamedTuple):
    """One option of a multiple-choice question."""

    canonical: str
    text: str  # as the question spells it


@dataclass(frozen=True)
class Vocabulary:
    """Numbers a model's answers and question types. A run stores the fields, under these names, in a JSON file."""

    words: list[str]  # sorted
    answers: list[str]  # the spelling of each class, the most frequent first
    types: list[str]  # the question types, sorted
    openings: list[str]  # the opening words, such as "how many", that give a question without a known type one
    official: bool  # whether answers are compared after the VQA challenge's normalisation

    @classmethod
    def build(
        cls, questions: Sequence[Question], openings: list[str], min_count: int, min_groups: int = 1
    ) -> "Vocabulary":
        """Build the vocabulary of some training questions.

        Args:
            questions: The training questions.
            openings: The data's opening words, which give a question its type.
            min_count: An answer gets a class if it is a best answer to at least this many questions.
            min_groups: A word, a type or an opening is kept if at least this many groups of related questions use it.
                Above 1, that keeps the words of a single patient's questions out of the model's files.

        Raises:
            InputError: If there are too few or too many answers, too many types, or no words left.
        """
        answers = answer_spellings(questions, min_count)
        _check_answer_count(len(answers), min_count)
        types = sorted({question.type for question in questions})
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
        official = any(question.official for question in questions)
        return cls(words=words, answers=answers, types=types, openings=openings, official=official)

    def checksum(self) -> int:
        """Return a checksum of the words, answers and types, by which a model recognises its own vocabulary."""
        return zlib.crc32("\n".join([*self.words, *self.answers, *self.types]).encode())

    @cached_property
    def _classes(self) -> dict[str, int]:
        """The class of each canonical answer."""
        return {canonical_answer(answer, self.official): index for index, answer in enumerate(self.answers)}

    def targets(self, questions: Sequence[Question]) -> tuple[Tensor, Tensor]:
        """Return the questions' labels. Answers outside the vocabulary are left out.

        Returns:
            The classes [N, A] of each question's answers, the best first and padded with `NO_LABEL`, and their soft
            targets [N, A], padded with 0. A is the most that any question has, and at least 1.
        """
        class_of = self._classes
        labels = []  # for each question, pairs of a class and its soft target
        for question in questions:
            score_of = soft_targets(question.answers, self.official, question.alternatives)
            labels.append([(class_of[answer], score) for answer, score in score_of.items() if answer in class_of])
        shape = (len(labels), max(1, *map(len, labels)))
        classes = np.full(shape, NO_LABEL)
        scores = np.zeros(shape, dtype=np.float32)
        for row, pairs in enumerate(labels):
            for column, (answer_class, score) in enumerate(pairs):
                classes[row, column] = answer_class
                scores[row, column] = score
        return torch.from_numpy(classes), torch.from_numpy(scores)

    def choices(self, questions: Sequence[Question]) -> Tensor:
        """Return the classes [N, K] of each question's distinct choices, in a shuffled but fixed order.

        A choice outside the vocabulary is `UNKNOWN_CHOICE`, and `NO_CHOICE` pads. K is 0 if no question has choices.
        """
        offered = [self._shuffled_choices(question) for question in questions]
        classes = np.full((len(offered), max(map(len, offered), default=0)), NO_CHOICE)
        for row, choices in enumerate(offered):
            for column, choice in enumerate(choices):
                classes[row, column] = self._classes.get(choice.canonical, UNKNOWN_CHOICE)
        return torch.from_numpy(classes)

    def _shuffled_choices(self, question: Question) -> list[_Choice]:
        """Return a question's distinct choices, ordered by a hash, since a file may always list the right one first."""
        if not question.choices:
            return []
        first_spelling: dict[str, str] = {}
        for text in question.choices:
            first_spelling.setdefault(canonical_answer(text, self.official), text)

        def position(canonical: str) -> bytes:
            return hashlib.sha256(ascii((question.text, canonical)).encode()).digest()

        return [_Choice(canonical, first_spelling[canonical]) for canonical in sorted(first_spelling, key=position)]

    def answer(self, question: Question, column: int) -> str:
        """Return the answer for which a column of a question's scores stands.

        The first C columns are the classes. Any further ones are the question's choices, in the order of `choices`.
        """
        if column < len(self.answers):
            return self.answers[column]
        return self._shuffled_choices(question)[column - len(self.answers)].text

    def answers_to(self, questions: Sequence[Question], columns: Tensor | NDArray[np.int64]) -> list[str]:
        """Return the `answer` of each question, given one column for each."""
        return [self.answer(question, column) for question, column in zip(questions, columns.tolist(), strict=True)]

    def type_indices(self, questions: Sequence[Question]) -> Tensor:
        """Return [N]: the index of each question's type in `types`.

        If its own type is not there, its opening words decide. If that type is not there either, its index is
        `len(types)`, which stands for every type that training did not have, or had in too few groups.
        """
        index_of = {name: index for index, name in enumerate(self.types)}
        openings = set(self.openings)
        indices = []
        for question in questions:
            name = question.type if question.type in index_of else type_of(question.text, openings)
            indices.append(index_of.get(name, len(index_of)))
        return torch.tensor(indices)

    def counts(self, questions: Sequence[Question]) -> Tensor:
        """Return [types + 1, C]: how many annotators gave each answer to each type of question.

        The last row is that of the unknown types.
        """
        question_types = zip(questions, self.type_indices(questions).tolist(), strict=True)
        tally = Counter((type_index, answer) for question, type_index in question_types for answer in question.answers)
        counts = np.zeros((len(self.types) + 1, len(self.answers)), dtype=np.float32)
        for (type_index, answer), count in tally.items():
            answer_class = self._classes.get(canonical_answer(answer, self.official))
            if answer_class is not None:
                counts[type_index, answer_class] += count
        return torch.from_numpy(counts)

    def have_rare_answers(self, questions: Sequence[Question], counts: Tensor) -> NDArray[np.bool_]:
        """Return [N]: whether each question's best answer was rare in training, or never occurred.

        An answer is rare if its count is below the mean count of the answers that occurred for that type of question.

        Args:
            questions: The questions to judge.
            counts: [types + 1, C], the result of `counts` for the training questions.
        """
        types = self.type_indices(questions)
        classes, _ = self.targets(questions)
        best_class = classes[:, 0]
        # A question of an unknown type is compared with all of training.
        counts = torch.cat([counts[:-1], counts.sum(0, keepdim=True)])
        mean_count = counts.sum(1) / (counts > 0).sum(1).clamp_min(1)
        is_unknown = best_class == NO_LABEL
        is_rare = counts[types, best_class.clamp_min(0)] < mean_count[types]
        return (is_unknown | is_rare).numpy()
