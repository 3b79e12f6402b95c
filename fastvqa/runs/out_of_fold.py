"""The answers of cross-validation: how a fold stores them, and what a run makes of them all.

They hold the training questions and their labels. So only their `summary` goes into a model's file or its metrics.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fastvqa.data.columns import Integers
from fastvqa.data.dataset import VQADataset
from fastvqa.data.folds import Fold, labelled_questions, plan_folds
from fastvqa.data.groups import group_indices
from fastvqa.data.questions import Questions
from fastvqa.reliability.correctness_model import CurveEvidence
from fastvqa.reliability.interval import accuracy_interval
from fastvqa.reliability.metrics import Floats, Outcomes, summarise
from fastvqa.reliability.suspicion import suspicion
from fastvqa.report.comparison import paired_bootstrap
from fastvqa.runs import submission
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.files import read_json, reading

Columns = dict[str, list[Any]]  # by name, each with a value for every question
_OWN_COLUMNS = ("row", "log_odds", "suspicion")  # of a fold's file, besides those of `predict`'s table


def answers_path(folder: RunFolder, fold: Fold) -> Path:
    """Return the file that holds a fold's answers."""
    return folder.folds / f"{fold.name}.json"


def answer_fold(trained: TrainedModel, data: VQADataset, fold: Fold) -> Columns:
    """Ask a fold's model the questions that it never saw, and return what the fold stores."""
    questions = labelled_questions(data)[fold.asked]
    predictions = trained.predict(questions, data.store)
    columns = {name: list(cells) for name, cells in submission.table_columns(questions, predictions, {}).items()}
    if_right, if_mistaken = trained.label_chances(questions, data.store)
    log_odds = trained.scorer.calibration.log_odds(predictions.confidence)
    log_odds[~(predictions.familiar & predictions.format_in_val)] = np.nan  # their confidence comes from another rule
    return columns | {
        "row": np.flatnonzero(fold.asked).tolist(),
        "log_odds": [None if np.isnan(value) else value for value in log_odds.tolist()],
        "suspicion": suspicion(predictions.outcomes(questions), if_right, if_mistaken).tolist(),
    }


@dataclass(frozen=True)
class _Answers:
    """The answers of the folds that were given one fraction of the groups, in the order of the labelled questions."""

    columns: Columns
    outcomes: Outcomes
    fold: Integers  # the number of the fold that answered each question
    given: int  # the mean number of questions that a fold was given

    @classmethod
    def read(cls, folder: RunFolder, folds: Sequence[Fold], labelled: Questions) -> Self:
        paths = [answers_path(folder, fold) for fold in folds]
        parts = [part for part in map(read_json, paths) if part]  # a fold may have had nothing to answer
        with reading(folder.folds):
            joined = {name: [cell for part in parts for cell in part[name]] for name in parts[0]}
            order = np.argsort(joined["row"])
            columns = {name: [cells[index] for index in order] for name, cells in joined.items()}
            outcomes = Outcomes.of(labelled[np.array(columns["row"])], columns["answer"], columns["confidence"])
        numbers = np.repeat(np.arange(len(parts)), [len(part["row"]) for part in parts])
        return cls(columns, outcomes, numbers[order], round(np.mean([fold.given.sum() for fold in folds])))


class OutOfFold:
    """Every labelled question's answer, from a model that never saw its group. The folds must be finished.

    Attributes:
        outcomes: The scored answers.
        suspicion: For each, from 0 to 1, that its label is wrong.
        evidence: What the answers say about the confidence.
    """

    def __init__(self, folder: RunFolder, data: VQADataset, fold_count: int) -> None:
        labelled = labelled_questions(data)
        *curve, (fraction, folds) = plan_folds(labelled, fold_count).items()
        self._fold_count = fold_count
        self._answers = _Answers.read(folder, folds, labelled)
        self._curve = {
            smaller: _Answers.read(folder, point, labelled)
            for smaller, point in curve
            if all(answers_path(folder, fold).exists() for fold in point)
        }
        self._curve[fraction] = self._answers
        self.outcomes = self._answers.outcomes
        self.suspicion: Floats = np.array(self._answers.columns["suspicion"])
        self.evidence = CurveEvidence(np.array(self._answers.columns["log_odds"], float), self.outcomes.correct)

    @property
    def can_fit_confidence(self) -> bool:
        """Whether the folds gave log-odds, as only the default calibration does."""
        return not np.isnan(self.evidence.log_odds).all()

    def refit_confidence(self) -> None:
        """Refit each fold's confidence on the other folds' answers, as the run's own is on all of them."""
        assert self.outcomes.confidence is not None
        confidence = self.outcomes.confidence.copy()
        applies = ~np.isnan(self.evidence.log_odds)
        for number in range(self._fold_count):
            is_own = self._answers.fold == number
            others = CurveEvidence(*(values[~is_own] for values in self.evidence))
            confidence[is_own & applies] = others.fit()(self.evidence.log_odds[is_own & applies])
        self.outcomes = replace(self.outcomes, confidence=confidence)

    def summary(self) -> dict[str, Any]:
        """Return the entry `cross_validation` of metrics.json, which names no question and no question type."""
        figures = {name: value for name, value in summarise(self.outcomes).items() if "question_type" not in name}
        groups = group_indices(self.outcomes.questions)
        # The run's model is not a fold's, and differs by the luck of training. Nadeau and Bengio (2003) allow for that.
        inflation = 1 + self._fold_count / (self._fold_count - 1)
        curve = [
            {"fraction": fraction, "questions": answers.given, "accuracy": float(answers.outcomes.score.mean())}
            for fraction, answers in self._curve.items()
        ]
        gain = None
        if len(curve) > 1:
            before = list(self._curve.values())[-2].outcomes
            gain = paired_bootstrap(self.outcomes.score - before.score, groups)._asdict()
        return figures | {
            "accuracy_interval": accuracy_interval(self.outcomes.score, groups, inflation),
            "folds": self._fold_count,
            "fitted": False,
            "learning_curve": curve,
            "last_gain": gain,
        }

    def most_suspect_first(self) -> Integers:
        """Return the places of the answers, by falling suspicion."""
        return np.argsort(-self.suspicion, kind="stable")

    def write_table(self, path: Path) -> None:
        """Write `predict`'s columns and the suspicion as a CSV file, with the most suspect label first."""
        assert self.outcomes.confidence is not None
        columns = {name: cells for name, cells in self._answers.columns.items() if name not in _OWN_COLUMNS}
        columns |= {"confidence": self.outcomes.confidence.tolist(), "suspicion": self.suspicion.tolist()}
        order = self.most_suspect_first()
        submission.write_columns(path, {name: [cells[index] for index in order] for name, cells in columns.items()})
