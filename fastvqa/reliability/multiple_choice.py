"""Restricts a model's answers to the choices that a multiple-choice question offers.

Throughout, `choices` [B, K] is as `Vocabulary.choices` gives it. An entry is the class of a known choice,
`UNKNOWN_CHOICE` for one outside the vocabulary, or `NO_CHOICE` as padding. An open question has only padding, and K is
0 if all questions are open. C is the number of classes.
"""

import torch
from torch import Tensor

from fastvqa.data.batch import NO_LABEL
from fastvqa.data.vocabulary import NO_CHOICE, UNKNOWN_CHOICE
from fastvqa.methods.temperature import LabelledLogits

# A question's format: it is open, or has choices of which the model knows all, some or none. Accuracy in one format
# says nothing of another. Runs store these numbers.
OPEN = 0
ALL_KNOWN = 1
SOME_KNOWN = 2
NONE_KNOWN = 3
QUESTION_FORMATS = (OPEN, ALL_KNOWN, SOME_KNOWN, NONE_KNOWN)

_MIN_COMMON_FRACTION = 0.1  # of the questions, for a format to count as common
_MIN_LOGIT = -1e4
_TIE_BREAK = 1e-5  # sets tied choices apart, so that the same one leads whatever a batch's rounding


def restrict_to_choices(logits: Tensor, choices: Tensor) -> Tensor:
    """Turn logits [B, C] into log-probabilities [B, C + K] over what each question may answer.

    An open question keeps the first C columns, and one with choices gets the last K. The other columns are -inf. If K
    is 0, the logits are returned as they are.

    The model has learnt nothing about an unknown choice, which gets the mean logit. So such a choice wins only where
    the model rules out the known ones. Two spellings of one class each get its logit, and so are equally likely.
    """
    if not choices.shape[1]:
        return logits
    mean_logit = logits.clamp_min(_MIN_LOGIT).mean(1, keepdim=True)
    is_known = choices >= 0
    base_logits = torch.where(is_known, logits.gather(1, choices.clamp_min(0)).clamp_min(_MIN_LOGIT), mean_logit)
    # Choices tie if they are unknown or spell one class. Each is lowered by one step for each such choice before it,
    # and an unknown one by a further step, so that it also loses a tie with a known one.
    same_before = (choices[:, :, None] == choices[:, None]).long().tril(-1).sum(2)  # [B, K]
    steps = same_before + (~is_known).long()
    choice_logits = base_logits - _TIE_BREAK * (1 + base_logits.abs()) * steps
    choice_logits = choice_logits.masked_fill(choices == NO_CHOICE, -torch.inf)
    has_choices = choice_counts(choices)[:, None] > 0
    open_logits = logits.masked_fill(has_choices, -torch.inf)
    return torch.cat([open_logits, choice_logits], 1).log_softmax(1)


def restrict_with_labels(logits: Tensor, target: Tensor, score: Tensor, choices: Tensor) -> LabelledLogits:
    """Apply `restrict_to_choices`, and move the labels `target` [B, A] to the columns of the choices that they name.

    A label is dropped if it is not among the choices, or if the question has a single choice and so tests nothing.
    """
    if not choices.shape[1]:
        return logits, target, score
    counts = choice_counts(choices)[:, None]
    matches = target[:, :, None] == choices[:, None]  # [B, A, K]
    is_kept = matches.any(2) & (counts > 1)
    choice_column = logits.shape[1] + matches.int().argmax(2)
    moved_target = torch.where(is_kept, choice_column, NO_LABEL)
    return restrict_to_choices(logits, choices), torch.where(counts > 0, moved_target, target), score


def choice_counts(choices: Tensor) -> Tensor:
    """Return each question's number of choices [B], which is 0 for an open one."""
    return (choices != NO_CHOICE).sum(1)


def known_fraction(choices: Tensor) -> Tensor:
    """Return the fraction [B] of each question's choices that are in the vocabulary, in float64; 1 for an open one."""
    unknown_counts = (choices == UNKNOWN_CHOICE).sum(1).double()
    return 1 - unknown_counts / choice_counts(choices).clamp_min(1)


def chance_accuracy(choices: Tensor, class_count: int) -> Tensor:
    """Return the probability [B] that a random answer is right: one of the choices, or else one of all classes."""
    counts = choice_counts(choices)
    return 1 / torch.where(counts > 0, counts, class_count).double()


def question_formats(choices: Tensor) -> Tensor:
    """Return each question's format [B], as one of `QUESTION_FORMATS`."""
    fraction = known_fraction(choices)
    if_any_unknown = torch.where(fraction > 0, SOME_KNOWN, NONE_KNOWN)
    if_has_choices = torch.where(fraction == 1, ALL_KNOWN, if_any_unknown)
    return torch.where(choice_counts(choices) > 0, if_has_choices, OPEN)


def common_formats(choices: Tensor) -> list[int]:
    """Return the formats that are common enough among these questions for a guarantee to cover them.

    `NONE_KNOWN` is never among them, since the answer to such a question is a mere guess.
    """
    formats = question_formats(choices)
    return [each for each in (OPEN, ALL_KNOWN, SOME_KNOWN) if (formats == each).double().mean() >= _MIN_COMMON_FRACTION]
