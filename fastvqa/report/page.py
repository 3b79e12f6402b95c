"""report.html: one file that shows how a run trained and where it goes wrong."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastvqa import metrics
from fastvqa.data.folder import VQADataset
from fastvqa.data.overlap import Overlap, overlaps
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.inference.evaluation import named_split
from fastvqa.inference.trained import TrainedModel
from fastvqa.metrics import Outcomes
from fastvqa.report import confidence, tables
from fastvqa.report.pictures import Thumbnails, thumbnails
from fastvqa.report.templates import render
from fastvqa.utils.files import write_text

_MISTAKES = 15


def _by_question_type(trained: TrainedModel, outcomes: Outcomes) -> list[list[str]]:
    """Each type's accuracy beside that of always giving its commonest training answer."""
    questions, counts = outcomes.questions, trained.model.counts.cpu()
    commonest = counts.argmax(1).where(counts.sum(1) > 0, counts.sum(0).argmax())
    guesses = [trained.vocabulary.answers[index] for index in commonest[trained.vocabulary.groups(questions)].tolist()]
    types = [question.type for question in questions]
    model, blind = (metrics.mean_by(types, own.score) for own in (outcomes, Outcomes.of(questions, guesses, None)))
    guess = dict(zip(types, guesses, strict=True))
    return [
        [name, guess[name], f"{count:,}", tables.percent(blind[name]), tables.percent(model[name])]
        for name, count in Counter(types).most_common()
    ]


class _Mistake(NamedTuple):
    question: Question
    answer: str
    references: str
    confidence: float
    thumbnails: Thumbnails


def _mistakes(trained: TrainedModel, outcomes: Outcomes, store: FeatureStore | None) -> list[_Mistake]:
    assert outcomes.confidence is not None
    wrong = np.flatnonzero(outcomes.score == 0)
    mistakes = []
    for row in wrong[np.argsort(-outcomes.confidence[wrong], kind="stable")[:_MISTAKES]]:
        question = outcomes.questions[row]
        references = " · ".join(answer for answer, _ in Counter(question.answers).most_common(3))
        pictures = thumbnails(trained, question, store)
        mistakes.append(_Mistake(question, outcomes.answers[row], references, outcomes.confidence[row], pictures))
    return mistakes


def _shared_with_train(trained: TrainedModel, data: VQADataset, outcomes: dict[str, Outcomes]) -> dict[str, Overlap]:
    """Empty for other data than the run's own, whose train split the model has not seen."""
    if data.fingerprint != trained.record.data_fingerprint:
        return {}
    splits = {name: split.questions for name, split in outcomes.items()}
    return overlaps(named_split(trained.record, data, "train"), splits, data.store)


def write_report(
    path: Path, trained: TrainedModel, data: VQADataset, outcomes: dict[str, Outcomes], figures: dict[str, Any]
) -> None:
    from fastvqa.report import charts  # matplotlib is slow to load

    store = data.store if trained.record.encoder else None
    fitted, bound = trained.fitted, figures["risk"]
    splits = {tables.split_label(name, figures["splits"][name]): own for name, own in outcomes.items()}
    sections = {
        "Training": {
            "Loss": charts.curve(fitted.history, "loss", "training loss"),
            "Accuracy on a sample of val": charts.curve(fitted.history, "val_accuracy", "accuracy"),
        },
        "Confidence": {
            "Reliability; a dot's size shows its share of the questions": charts.reliability(splits),
            "Risk and coverage": charts.risk_coverage(splits),
        },
    }
    if fitted.rank:
        sections["Rank"] = {
            f"{label} on the fitting part of val over rank, before calibration": charts.over_rank(
                fitted.trials, fitted.rank, column, label
            )
            for column, label in ((1, "Accuracy"), (2, "ECE"))
        }
    page = render(
        "page.html",
        title=tables.describe(figures),
        run=figures,
        summary=tables.split_rows(
            ["split"], [([tables.split_label(*pair)], pair[1]) for pair in figures["splits"].items()]
        ),
        calibration=confidence.calibration_rows(figures["splits"]),
        promises=bound and (*confidence.promise_rows(bound, figures["splits"]), confidence.promise_note(bound)),
        shared=_shared_with_train(trained, data, outcomes),
        sections=sections,
        details={
            name: (_by_question_type(trained, own), _mistakes(trained, own, store)) for name, own in splits.items()
        },
        settings=[[name, str(value)] for name, value in vars(trained.record.settings).items()],
    )
    write_text(path, page)
