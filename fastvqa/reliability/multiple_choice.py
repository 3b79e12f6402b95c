"""Multiple choice: a model's answers narrowed to those that a question offers.

`choices` [B, K] is as `Vocabulary.choices` gives it. K is 0 if no question has any.
"""

import torch
from torch import Tensor

from fastvqa.data.batch import NO_LABEL
from fastvqa.data.vocabulary import NO_CHOICE, UNKNOWN_CHOICE
from fastvqa.methods.temperature import LabelledLogits

# The forms in which a question can be asked. What val shows of one form says nothing of another.
QUESTION_FORMATS = OPEN, ALL_KNOWN, SOME_KNOWN, NONE_KNOWN = range(4)
_LEAST_SHARE = 0.1  # of val, for a form to count as shown
_LOWEST_LOGIT = -1e4
_TIE = 1e-5  # sets unknown choices apart, so that the same one leads in every batch


def restrict_to_choices(logits: Tensor, choices: Tensor) -> Tensor:
    """From [B, C] to log-probabilities [B, C + K], which lie in the last K columns for a question that has choices.

    The model has learnt nothing of an unknown choice, which gets the mean logit. So it wins where the model rules the
    known ones out.
    """
    if not choices.shape[1]:
        return logits
    mean = logits.clamp_min(_LOWEST_LOGIT).mean(1, keepdim=True)
    unknown = mean - _TIE * (1 + mean.abs()) * (choices == UNKNOWN_CHOICE).cumsum(1)
    known = logits.gather(1, choices.clamp_min(0)).clamp_min(_LOWEST_LOGIT)
    offered = torch.where(choices >= 0, known, unknown).masked_fill(choices == NO_CHOICE, -torch.inf)
    return torch.cat([logits.masked_fill(choice_counts(choices)[:, None] > 0, -torch.inf), offered], 1).log_softmax(1)


def restrict_with_labels(logits: Tensor, target: Tensor, score: Tensor, choices: Tensor) -> LabelledLogits:
    """`restrict_to_choices`, with the labels moved to its columns. A lone choice shows nothing, and gets no label."""
    if not choices.shape[1]:
        return logits, target, score
    counts, matches = choice_counts(choices)[:, None], target[:, :, None] == choices[:, None]
    moved = torch.where(matches.any(2) & (counts > 1), logits.shape[1] + matches.int().argmax(2), NO_LABEL)
    return restrict_to_choices(logits, choices), torch.where(counts > 0, moved, target), score


def choice_counts(choices: Tensor) -> Tensor:
    return (choices != NO_CHOICE).sum(1)


def known_fraction(choices: Tensor) -> Tensor:
    """Of each question's choices, in float64; 1 if it has none."""
    return 1 - (choices == UNKNOWN_CHOICE).sum(1).double() / choice_counts(choices).clamp_min(1)


def chance_accuracy(choices: Tensor, classes: int) -> Tensor:
    """The chance that an answer drawn at random is right."""
    counts = choice_counts(choices)
    return 1 / torch.where(counts > 0, counts, classes).double()


def question_formats(choices: Tensor) -> Tensor:
    share = known_fraction(choices)
    by_share = torch.where(share == 1, ALL_KNOWN, torch.where(share > 0, SOME_KNOWN, NONE_KNOWN))
    return torch.where(choice_counts(choices) > 0, by_share, OPEN)


def common_formats(choices: Tensor) -> list[int]:
    """Those that these questions have often enough to speak for. No number of them vouches for a mere guess."""
    forms = question_formats(choices)
    return [form for form in (OPEN, ALL_KNOWN, SOME_KNOWN) if (forms == form).double().mean() >= _LEAST_SHARE]
