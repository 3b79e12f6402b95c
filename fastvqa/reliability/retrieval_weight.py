"""Decides whether a model uses its retrieval head, and with what weight beside the network's log-probabilities.

Each candidate weight is judged by its gains: for every question, the answer's score (from 0 for wrong to 1 for right)
with the head at that weight, less its score without the head. `z_score` gives their sum in standard errors.
"""

from collections.abc import Sequence

import numpy as np

from fastvqa.data.groups import group_indices
from fastvqa.methods.model import Retriever
from fastvqa.methods.temperature import fit_temperature_in_chunks
from fastvqa.reliability.encoded import EncodedQuestions
from fastvqa.reliability.metrics import Floats, Outcomes, z_score

_CANDIDATE_WEIGHTS = (5, 10, 20, 40)


def choose_retrieval_weight(head: Retriever, selection: EncodedQuestions) -> None:
    """Attach `head` to the model at a fitted weight and temperature, or leave it off if no weight helps.

    Accuracy is nearly flat in the weight. So among the weights that help, the largest is taken that is within one
    standard error of the best.

    Args:
        head: A fitted retrieval head. Its weight is 0, or the one that an earlier val chose.
        selection: Val's selection split, the part that may make choices. Its model must have no retrieval head yet.
    """
    model = selection.model
    judge = _Judge(selection)
    scores_without_head = _answer(selection).score
    earlier_weight = head.weight.item()

    model.memory = head
    helpful_gains = {}  # by weight
    for weight in _CANDIDATE_WEIGHTS:
        head.weight.fill_(weight)
        outcomes = _answer(selection)
        gains = outcomes.score - scores_without_head
        if judge.helps(gains, outcomes.answers, was_chosen_earlier=weight == earlier_weight):
            helpful_gains[weight] = gains
    if not helpful_gains:
        model.memory = None
        return

    best_gains = max(helpful_gains.values(), key=np.sum)
    near_best = [weight for weight, gains in helpful_gains.items() if z_score(gains - best_gains, judge.groups) > -1]
    head.weight.fill_(max(near_best))
    head.temperature.fill_(1)  # so that the new temperature is fitted to unscaled log-probabilities
    head.temperature.fill_(fit_temperature_in_chunks(selection.log_probabilities()))


def _answer(selection: EncodedQuestions) -> Outcomes:
    """Answer the questions with the model as it now is, and score the answers."""
    _, columns = selection.best_answers()
    return selection.outcomes(columns)


class _Judge:
    """Decides whether the gains on the selection split show that a weight helps."""

    def __init__(self, selection: EncodedQuestions) -> None:
        vocabulary = selection.vocabulary
        questions = selection.questions
        counts = selection.model.counts.cpu()  # [question types, answers], in training
        commonest_classes = counts.argmax(1)[vocabulary.type_indices(questions)]
        # For each question, what the prior alone would say: the commonest training answer for its type.
        self.prior_answers = np.array([vocabulary.answers[index] for index in commonest_classes])
        self.has_rare_answer = vocabulary.have_rare_answers(questions, counts)
        self.groups = group_indices(questions)
        self.method_removes_prior = selection.model.members[0].method.removes_prior

    def helps(self, gains: Floats, answers: Sequence[str], was_chosen_earlier: bool) -> bool:
        """Return whether the weight that gave these `gains` and `answers` is worth using.

        A new weight must raise the accuracy by more than one standard error. A weight that an earlier val chose need
        only lower it by less than one standard error.
        """
        min_z_score = -1 if was_chosen_earlier else 1
        is_more_accurate = z_score(gains, self.groups) > min_z_score
        if not self.method_removes_prior:
            return is_more_accurate

        # A method such as RMLVQA unlearns the answers' prior. Val has that prior, and would reward a head that merely
        # brought it back. So the head must also gain when it gets no credit for giving the prior's answer.
        gains_beyond_prior = np.where(answers == self.prior_answers, gains.clip(max=0), gains)
        min_z_score = -1 if was_chosen_earlier else 0
        beats_prior = z_score(gains_beyond_prior, self.groups) > min_z_score
        spares_rare_answers = bool(gains_beyond_prior[self.has_rare_answer].sum() >= 0)
        return is_more_accurate and beats_prior and spares_rare_answers
