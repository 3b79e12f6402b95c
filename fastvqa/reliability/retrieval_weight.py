"""Choosing how much the memory counts, on the fitting part of val."""

import numpy as np

from fastvqa.data.groups import group_indices
from fastvqa.methods.model import Retriever
from fastvqa.methods.temperature import fit_temperature_in_chunks
from fastvqa.reliability import metrics
from fastvqa.reliability.encoded import EncodedQuestions

_WEIGHTS = (5, 10, 20, 40)


def choose_retrieval_weight(memory: Retriever, fitting: EncodedQuestions) -> None:
    """Gives the model, which has none, this memory if it gains more than a standard error.

    Accuracy is nearly flat in the weight, and so the largest is taken that is within a standard error of the best.
    A weight that an earlier val chose stays unless this one shows that it loses.
    """
    model = fitting.model
    vocabulary = fitting.vocabulary
    questions = fitting.questions
    counts = model.counts.cpu()
    commonest = np.array([vocabulary.answers[index] for index in counts.argmax(1)[vocabulary.type_indices(questions)]])
    is_rare = vocabulary.have_rare_answers(questions, counts)
    clusters = group_indices(questions)
    without = fitting.outcomes(fitting.best_answers()[1])
    earlier = memory.weight.item()
    model.memory = memory

    useful = {}
    for weight in _WEIGHTS:
        memory.weight.fill_(weight)
        outcomes = fitting.outcomes(fitting.best_answers()[1])
        changes = outcomes.score - without.score
        helps = metrics.z_score(changes, clusters) > (-1 if weight == earlier else 1)
        if model.members[0].method.removes_prior:
            # Val has the prior, and would reward a memory that merely brought it back.
            beyond_prior = np.where(outcomes.answers == commonest, changes.clip(max=0), changes)
            helps &= metrics.z_score(beyond_prior, clusters) > (-1 if weight == earlier else 0)
            helps &= bool(beyond_prior[is_rare].sum() >= 0)
        if helps:
            useful[weight] = changes
    if not useful:
        model.memory = None
        return
    best = max(useful.values(), key=np.sum)
    memory.weight.fill_(max(w for w, changes in useful.items() if metrics.z_score(changes - best, clusters) > -1))
    memory.temperature.fill_(1)
    memory.temperature.fill_(fit_temperature_in_chunks(fitting.log_probabilities()))
