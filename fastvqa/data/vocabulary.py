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

from fastvqa.data.answers import answer_tally, are_all_right, canonical_answer
from fastvqa.data.batch import NO_LABEL
from fastvqa.data.columns import Column, Integers, ListColumn
from fastvqa.data.common_parts import common_parts
from fastvqa.data.question_types import matching_openings, types_by_opening
from fastvqa.data.questions import Questions
from fastvqa.utils.errors import InputError

MAX_CLASSES = 100_000
MAX_TYPES = 1000
NO_CHOICE = -1  # pads the result of `Vocabulary.choices`
UNKNOWN_CHOICE = -2  # stands there for a choice that is not among the answers


def answer_spellings(questions: Questions, min_count: int) -> list[str]:
    """Return the answers that are a best answer to at least `min_count` questions, the most frequent first.

    Each is given in the spelling that the references use most often.
    """
    official = questions.any_official
    question_counts = _best_answers(questions, official).counts()
    frequent = [answer for answer, count in question_counts.items() if count >= min_count]
    frequent.sort(key=lambda answer: (-question_counts[answer], answer))

    spelling_counts = Counter(questions.answers.items.map(str.strip).counts())
    usual_spelling: dict[str, str] = {}
    unspelt = set(frequent)
    for spelling, _ in spelling_counts.most_common():
        if not unspelt:  # then the many rare spellings need not be normalised
            break
        answer = canonical_answer(spelling, official)
        if answer in unspelt:
            unspelt.remove(answer)
            usual_spelling[answer] = spelling
    return [usual_spelling.get(answer, answer) for answer in frequent]


def _best_answers(questions: Questions, official: bool) -> Column[str]:
    """Return the canonical answers for which the questions count: each one's consensus, or else its most frequent.

    Where every reference is right in full, as with alternatives or only a few annotators, they all count.
    """
    has_consensus = questions.consensus.array(lambda answer: answer is not None, bool)
    by_consensus = questions.consensus.take(has_consensus).map(lambda answer: canonical_answer(answer or "", official))
    others = questions[~has_consensus]
    tally = answer_tally(others, official).answers
    is_best = (tally.item_positions() == 0) | are_all_right(others).repeat(tally.lengths)
    return Column.concatenate([by_consensus, tally.items.take(is_best)])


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
    def build(cls, questions: Questions, openings: list[str], min_count: int, min_groups: int = 1) -> "Vocabulary":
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
        types = sorted(questions.type.distinct())
        if len(types) > MAX_TYPES:
            raise InputError(f"the train split has {len(types):,} question types, past the limit of {MAX_TYPES:,}")
        words_by_text = questions.one_for_each_text().words
        words = sorted(common_parts(questions, questions.text, words_by_text, min_groups))
        if min_groups > 1:
            if not words:
                raise InputError(
                    f"no word occurs in the training questions of {min_groups} groups of related images, so the "
                    "model would know none. Add data, or give --min-word-groups 1 if every word may be shared"
                )
            each_type_alone = ListColumn.of([name] for name in questions.type.distinct())
            types = sorted(common_parts(questions, questions.type, each_type_alone, min_groups))
            openings_by_text = matching_openings(words_by_text, openings)
            openings = sorted(common_parts(questions, questions.text, openings_by_text, min_groups))
        official = questions.any_official
        return cls(words=words, answers=answers, types=types, openings=openings, official=official)

    def checksum(self) -> int:
        """Return a checksum of the words, answers and types, by which a model recognises its own vocabulary."""
        return zlib.crc32("\n".join([*self.words, *self.answers, *self.types]).encode())

    def has_word(self, word: str) -> bool:
        """Return whether `word` is one of `words`."""
        return word in self._word_set

    @cached_property
    def _word_set(self) -> set[str]:
        return set(self.words)

    @cached_property
    def _classes(self) -> dict[str, int]:
        """The class of each canonical answer."""
        return {canonical_answer(answer, self.official): index for index, answer in enumerate(self.answers)}

    def targets(self, questions: Questions) -> tuple[Tensor, Tensor]:
        """Return the questions' labels. Answers outside the vocabulary are left out.

        Returns:
            The classes [N, A] of each question's answers, the best first and padded with `NO_LABEL`, and their soft
            targets [N, A], padded with 0. A is the most that any question has, and at least 1.
        """
        if not questions.is_labelled:
            return torch.full((len(questions), 1), NO_LABEL), torch.zeros(len(questions), 1, dtype=torch.float32)
        tally, annotators = answer_tally(questions, self.official)
        classes = self._classes_of(tally.items)
        # With ten annotators, this is the VQA accuracy that the answer would get.
        crowd_scores = np.minimum(1.0, 0.3 * annotators)
        scores = np.where(are_all_right(questions).repeat(tally.lengths), 1, crowd_scores).astype(np.float32)
        is_known = classes != NO_LABEL
        known = tally.filter(is_known)
        class_table = known.padded(classes[is_known], NO_LABEL, min_width=1)
        score_table = known.padded(scores[is_known], 0, min_width=1)
        return torch.from_numpy(class_table), torch.from_numpy(score_table)

    def _classes_of(self, canonical_answers: Column[str]) -> Integers:
        """Return the class of each canonical answer, or `NO_LABEL`."""
        class_of = self._classes
        return canonical_answers.array(lambda answer: class_of.get(answer, NO_LABEL), np.int64)

    def choices(self, questions: Questions) -> Tensor:
        """Return the classes [N, K] of each question's distinct choices, in a shuffled but fixed order.

        A choice outside the vocabulary is `UNKNOWN_CHOICE`, and `NO_CHOICE` pads. K is 0 if no question has choices.
        """
        offered = self._offered_choices(questions)
        classes = offered.items.array(lambda choice: self._classes.get(choice.canonical, UNKNOWN_CHOICE), np.int64)
        return torch.from_numpy(offered.padded(classes, NO_CHOICE))

    def _offered_choices(self, questions: Questions) -> ListColumn[_Choice]:
        """Return the `_shuffled_choices` of each question."""
        if not questions.choices.lengths.any():
            return ListColumn(Column.of([]), questions.choices.lengths)
        return ListColumn.of(map(self._shuffled_choices, questions.text, questions.choices))

    def _shuffled_choices(self, text: str, choices: Sequence[str]) -> list[_Choice]:
        """Return a question's distinct choices, ordered by a hash, since a file may always list the right one first.

        Two spellings of one class, such as "Aa" and "aa", stay two choices. A model scores them alike, and prefers
        the one that the hash puts first.
        """

        def digest(spelling: str) -> bytes:
            return hashlib.sha256(ascii((text, spelling)).encode()).digest()

        distinct = {_Choice(canonical_answer(choice, self.official), choice) for choice in choices}
        return sorted(distinct, key=lambda choice: (digest(choice.canonical), digest(choice.text)))

    def answer(self, questions: Questions, row: int, column: int) -> str:
        """Return the answer for which a column of one question's scores stands.

        The first C columns are the classes. Any further ones are the question's choices, in the order of `choices`.
        """
        if column < len(self.answers):
            return self.answers[column]
        choices = self._shuffled_choices(questions.text[row], questions.choices[row])
        return choices[column - len(self.answers)].text

    def answers_to(self, questions: Questions, columns: Tensor | NDArray[np.int64]) -> Column[str]:
        """Return the `answer` of each question, given one column for each."""
        numbers = columns.cpu().numpy() if isinstance(columns, Tensor) else columns
        if (numbers < len(self.answers)).all():
            return Column(self.answers, numbers)
        return Column.of(self.answer(questions, row, column) for row, column in enumerate(numbers.tolist()))

    def type_indices(self, questions: Questions) -> Tensor:
        """Return [N]: the index of each question's type in `types`.

        If its own type is not there, its opening words decide. If that type is not there either, its index is
        `len(types)`, which stands for every type that training did not have, or had in too few groups.
        """
        index_of = {name: index for index, name in enumerate(self.types)}
        unknown = len(self.types)

        def indices_of(names: Column[str]) -> NDArray[np.int64]:
            return names.array(lambda name: index_of.get(name, unknown), np.int64)

        indices = indices_of(questions.type)
        is_unknown = indices == unknown
        if is_unknown.all():
            indices = indices_of(types_by_opening(questions, self.openings))
        elif is_unknown.any():
            indices[is_unknown] = indices_of(types_by_opening(questions[is_unknown], self.openings))
        return torch.from_numpy(indices)

    def counts(self, questions: Questions) -> Tensor:
        """Return [types + 1, C]: how many annotators gave each answer to each type of question.

        The last row is that of the unknown types.
        """
        tally, annotators = answer_tally(questions, self.official)
        classes = self._classes_of(tally.items)
        types = self.type_indices(questions).numpy().repeat(tally.lengths)
        is_known = classes != NO_LABEL
        counts = np.zeros((len(self.types) + 1, len(self.answers)), dtype=np.float32)
        cells = types[is_known] * len(self.answers) + classes[is_known]
        np.add.at(counts.reshape(-1), cells, annotators[is_known].astype(np.float32))
        return torch.from_numpy(counts)

    def have_rare_answers(self, questions: Questions, counts: Tensor) -> NDArray[np.bool_]:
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
