"""Choosing GLEN's rank on the fitting part of val."""

from collections.abc import Sequence

import torch

from fastvqa import metrics
from fastvqa.confidence.encoded import EncodedQuestions
from fastvqa.confidence.scorer import fit_methods
from fastvqa.data.identity import cluster_numbers, sample, with_other_pictures
from fastvqa.data.question import Question
from fastvqa.methods import glen

_PROBES = 4000


def probe_questions(train: Sequence[Question]) -> list[Question]:
    """Training questions, each asked of another training picture, to show whether a lower rank changes answers.

    That needs no labels. The questions as they stand would show too little, since the model has learnt them by heart.
    """
    return with_other_pictures(sample(train, _PROBES)) if train else []


@torch.no_grad()
def choose_rank(val: EncodedQuestions, probes: EncodedQuestions | None = None) -> tuple[int, list[glen.Trial]]:
    """Factorises the model's heads, at the rank of its settings or at a safe one."""
    fitting, model = val.fitting_part(), val.model
    clusters, probe_clusters = cluster_numbers(fitting.questions), cluster_numbers(probes.questions if probes else [])

    def measure() -> glen.Measurement:
        fit_methods(fitting)
        log_p, classes = fitting.best_answers()
        outcomes = fitting.outcomes(classes)
        ece = metrics.ece(log_p.exp().cpu().numpy(), outcomes.correct)
        probe_answers = probes.best_answers()[1] if probes else classes[:0]
        return glen.Measurement(outcomes.score, ece, clusters, probe_answers.cpu().numpy(), probe_clusters)

    ratio = model.settings.rank_ratio
    rank = glen.rank_for_ratio(model.heads(), ratio) if ratio else model.settings.rank
    return glen.factorise(model.heads(), model.install, measure, rank)
