"""Choosing GLEN's rank on the fitting part of val."""

import torch

from fastvqa.data.hashes import group_indices
from fastvqa.methods import glen
from fastvqa.reliability.encoded import EncodedQuestions
from fastvqa.reliability.scorer import fit_methods


@torch.no_grad()
def choose_rank(val: EncodedQuestions) -> tuple[int | None, list[glen.Trial]]:
    """Factorises the model's heads at the rank of its settings, or by `glen.factorise`'s own rule."""
    fitting, model = val.selection_split(), val.model
    clusters = group_indices(fitting.questions)

    def measure() -> glen.Measurement:
        fit_methods(fitting)
        log_p, classes = fitting.best_answers()
        outcomes = fitting.outcomes(classes)
        return glen.Measurement(outcomes.score, outcomes.correct, log_p.double().exp().cpu().numpy(), clusters)

    ratio = model.settings.rank_ratio
    rank = glen.rank_for_ratio([head.weight for head in model.heads()], ratio) if ratio else model.settings.rank
    return glen.factorise(model.heads(), model.install, measure, rank)
