"""The questions that a model supports: training's common wordings, of which the nearest is offered for any other.

A suggestion is never answered in a question's place, since the nearest wording may mean the opposite: "with contrast"
is nearer to "without contrast" than a true paraphrase is.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastvqa.data.columns import Column, ListColumn
from fastvqa.data.common_parts import common_parts
from fastvqa.data.question import words_of
from fastvqa.data.questions import Questions
from fastvqa.reliability.phrases import phrase_hash
from fastvqa.utils.weights import Buffers

# A backbone's `sentence_vectors`: for N questions, a pretrained model's vectors [N, width], or None without one.
SentenceVectors = Callable[[Questions], Tensor | None]

_MAX_QUESTIONS = 1024
_SPELLING_WIDTH = 1024  # buckets for the hashes of three consecutive letters


class SupportedQuestions(Buffers):
    """The commonest wordings of training. The names of its tensors are part of the stored format."""

    text_bytes: Tensor  # a JSON list of the wordings, the commonest first
    meanings: Tensor  # [wordings, width]: their unit sentence vectors, of width 0 if the model has no text encoder

    @classmethod
    def of(cls, train: Questions, min_groups: int, sentence_vectors: SentenceVectors) -> "SupportedQuestions | None":
        """Collect the wordings that at least `min_groups` groups used. Return None if there is none."""
        each_text_alone = ListColumn(Column.of(train.text.distinct()), np.ones(len(train.text.distinct()), np.int32))
        counts = train.text.counts()
        common = common_parts(train, train.text, each_text_alone, min_groups)
        commonest = sorted(common, key=lambda text: (-counts[text], text))[:_MAX_QUESTIONS]
        if not commonest:
            return None
        questions = Questions.from_columns({"id": Column.of(range(len(commonest))), "text": Column.of(commonest)})
        text_bytes = torch.tensor(list(json.dumps(commonest).encode()), dtype=torch.uint8)
        return cls({"text_bytes": text_bytes, "meanings": _meanings(questions, sentence_vectors).half()})

    @cached_property
    def texts(self) -> list[str]:
        """The wordings."""
        return json.loads(bytes(self.text_bytes.tolist()))

    @cached_property
    def words(self) -> ListColumn[str]:
        """The words of each."""
        return ListColumn.of(map(words_of, self.texts))

    @cached_property
    def _own_spellings(self) -> Tensor:
        return _spellings(self.words)

    def similarities(self, questions: Questions, sentence_vectors: SentenceVectors) -> Tensor:
        """Return how near [N, wordings] each question is to each wording, up to 1, in spelling and in any meaning."""
        in_spelling = _spellings(questions.words) @ self._own_spellings.T
        if not self.meanings.shape[1]:
            return in_spelling
        in_meaning = _meanings(questions, sentence_vectors) @ self.meanings.cpu().float().T
        return 0.75 * in_meaning + 0.25 * in_spelling


def _meanings(questions: Questions, sentence_vectors: SentenceVectors) -> Tensor:
    vectors = sentence_vectors(questions)
    return torch.zeros(len(questions), 0) if vectors is None else F.normalize(vectors)


def _spellings(rows: Iterable[Sequence[str]]) -> Tensor:
    """Return a unit vector for each row of words, which counts its runs of three letters. So a typo moves it little."""
    vectors = []
    for words in rows:
        text = f" {' '.join(words)} "
        buckets = [phrase_hash(text[start : start + 3]) % _SPELLING_WIDTH for start in range(len(text) - 2)]
        vectors.append(np.bincount(buckets, minlength=_SPELLING_WIDTH))
    return F.normalize(torch.from_numpy(np.array(vectors, np.float32)))
