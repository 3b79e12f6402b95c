"""Decides whether a model uses its retrieval head, and with what weight beside the network's log-probabilities.

Each candidate weight is judged by its Brier score, at the temperature that suits it. `z_score` gives the gain over the
network alone in standard errors.
"""

from collections.abc import Callable

from torch import Tensor

from fastvqa.data.groups import group_indices
from fastvqa.methods.model import Retriever
from fastvqa.methods.temperature import LabelledLogits, fit_temperature, fit_temperature_in_chunks
from fastvqa.reliability.brier import brier_scores, first_near_best
from fastvqa.reliability.encoded import Chunk, EncodedQuestions
from fastvqa.reliability.metrics import Floats, z_score
from fastvqa.reliability.multiple_choice import restrict_with_labels

CANDIDATE_WEIGHTS = (20, 40, 10, 5)  # in order of preference
_PRIOR_SMOOTHING = 10  # answers that each question type is given besides its own, spread evenly over the vocabulary


def choose_retrieval_weight(head: Retriever, selection: EncodedQuestions) -> None:
    """Attach `head` to the model at a fitted weight and temperature, or leave it off if no weight helps.

    Accuracy is nearly flat in the weight, and was usually best at 20. So among the weights that help, the first is
    taken that is within one standard error of the best.

    Args:
        head: A fitted retrieval head. Its weight is 0, or the one that an earlier val chose.
        selection: Val's selection split, the part that may make choices. Its model must have no retrieval head yet.
    """
    model = selection.model
    groups = group_indices(selection.questions)
    without_head = _losses(selection)
    earlier_weight = head.weight.item()

    model.memory = head
    head.temperature.fill_(1)  # so that the new temperature is fitted to unscaled log-probabilities
    helpful: dict[float, Floats] = {}  # the losses, by weight
    for weight in CANDIDATE_WEIGHTS:
        head.weight.fill_(weight)
        with_head = _losses(selection)
        # A new weight must gain. One that an earlier val chose need only lose less than a standard error.
        min_z_score = -1 if weight == earlier_weight else 0
        gains = [before - after for before, after in zip(without_head, with_head, strict=True)]
        if all(z_score(gain, groups) > min_z_score for gain in gains):
            helpful[weight] = with_head[0]
    if not helpful:
        model.memory = None
        return

    head.weight.fill_(first_near_best(helpful, groups))
    head.temperature.fill_(fit_temperature_in_chunks(selection.log_probabilities()))


def _losses(selection: EncodedQuestions) -> list[Floats]:
    """Return the Brier scores of the model as it now is and, if its method removes the prior, of it with the prior.

    A method such as RMLVQA unlearns the answers' prior. Val has that prior, and would reward a head that merely brought
    it back. So there the head must also help a model that is given the prior.
    """
    model = selection.model

    def log_p(chunk: Chunk) -> Tensor:
        return model.log_probabilities(chunk.features)

    plain, temperature = _tempered_brier(selection, log_p)
    if not model.members[0].method.removes_prior:
        return [plain]

    log_prior = (model.counts + _PRIOR_SMOOTHING / model.counts.shape[1]).log()  # [question types, answers]
    question_types = selection.vocabulary.type_indices(selection.questions).to(model.device)

    def logits_given_prior(chunk: Chunk) -> Tensor:
        return log_p(chunk) / temperature + log_prior[question_types[chunk.rows]]

    given_prior, _ = _tempered_brier(selection, logits_given_prior)
    return [plain, given_prior]


def _tempered_brier(selection: EncodedQuestions, logits_of: Callable[[Chunk], Tensor]) -> tuple[Floats, float]:
    """Fit a temperature to these logits, and return each question's Brier score under it, and the temperature.

    A question whose answer is outside the vocabulary scores 0, since no weight can get it right.
    """

    def labelled_logits(chunk: Chunk) -> LabelledLogits:
        return restrict_with_labels(logits_of(chunk), chunk.target, chunk.score, chunk.choices)

    temperature = fit_temperature(*labelled_logits(selection.sample()))

    def losses_of(chunk: Chunk) -> list[Tensor]:
        logits, target, score = labelled_logits(chunk)
        is_answerable = (target >= 0).any(1)
        return [brier_scores(logits / temperature, target, score) * is_answerable]

    (losses,) = selection.map_chunks(losses_of)
    return losses.cpu().numpy(), temperature
