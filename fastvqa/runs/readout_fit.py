"""Fits the read-out of a model that has a text encoder, once its weights are final. See `fastvqa.models.readout`."""

import zlib
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from fastvqa.data.columns import ListColumn
from fastvqa.data.common_parts import common_parts
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.methods.model import VQAModel, derive_seed
from fastvqa.models.updn import UpDn
from fastvqa.utils.console import debug

_MAX_WORDINGS = 2048  # on which the regression is fitted
_STANDARD_ERRORS = 2  # by which val must lose before the read-out's share is cut


@torch.no_grad()
def fit_readouts(model: VQAModel, train: Questions, val: Questions, score: Callable[[Questions], np.ndarray]) -> None:
    """Fit each member's read-out to the training wordings, and cut its share if val loses by it.

    Args:
        model: A trained model. One without a text encoder is left as it is.
        train: Its training questions.
        val: Questions that may choose something of the model.
        score: Returns the score of the model's answer to each of some questions.
    """
    first = model.backbone
    if not isinstance(first, UpDn) or first.sentence_readout is None:
        return
    model.eval()
    min_groups = model.settings.min_word_groups
    words_by_text = train.one_for_each_text().words
    slots = ListColumn.of(first.sentence_readout.pair_slots(first.word_ids(words_by_text).to(model.device)).tolist())
    common_slots = sorted(common_parts(train, train.text, slots, min_groups))
    # The vocabulary may have inherited rarer words, which an export takes out without fitting the read-out again.
    common_words = common_parts(train, train.text, words_by_text, min_groups)
    wordings = _wordings(train, common_words.intersection(first.spec.words))
    sentences = first.sentence_vectors(wordings)
    assert sentences is not None
    words = first.word_ids(wordings.words).to(model.device)

    readouts = []
    for index, member in enumerate(model.members):
        backbone = member.backbone
        assert isinstance(backbone, UpDn) and backbone.sentence_readout is not None
        encoded = backbone.encode_words(words)
        if not encoded.isfinite().all():  # training diverged, which calibration goes on to report
            return
        backbone.sentence_readout.common_pairs[common_slots] = 1
        backbone.sentence_readout.fit(sentences.to(model.device), encoded, derive_seed(model.settings.seed, index))
        readouts.append(backbone.sentence_readout)

    is_new = first.sentence_readout.is_new(first.word_ids(val.words).to(model.device)).cpu().numpy()
    if is_new.any():
        _cut_harmful_shares([readout.share for readout in readouts], lambda: score(val[is_new]))
    share = float(first.sentence_readout.share)
    debug(f"{model.settings.text_encoder} gives {share:.0%} of the encoding of a question whose wording is new")


def _wordings(train: Questions, known_words: set[str]) -> Questions:
    """Return the commonest distinct wordings, without the words that are too rare to leave a trace in the model."""
    counts: Counter[str] = Counter()
    for words, count in zip(train.one_for_each_text().words, train.text.counts().values(), strict=True):
        counts[" ".join(word for word in words if word in known_words)] += count
    commonest = sorted(counts, key=lambda text: (-counts[text], zlib.crc32(text.encode())))[:_MAX_WORDINGS]
    return Questions.of(Question(row, "", text) for row, text in enumerate(commonest))


def _cut_harmful_shares(shares: list[torch.Tensor], score: Callable[[], np.ndarray]) -> None:
    """Leave the shares at the most, of all, half or none, at which `score` is not clearly below that without them.

    A GRU that has seen enough wordings reads a new one better than the regression does.
    """
    fitted = [float(share) for share in shares]

    def score_at(fraction: float) -> np.ndarray:
        for share, value in zip(shares, fitted, strict=True):
            share.fill_(fraction * value)
        return score()

    without = score_at(0)
    for fraction in (1, 0.5, 0):
        gains = score_at(fraction) - without
        if gains.sum() >= -_STANDARD_ERRORS * np.linalg.norm(gains):
            return
