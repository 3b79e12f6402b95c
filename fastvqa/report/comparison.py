"""The rows of a table that compares runs, or files of predictions.

Runs that differ only in their seed share a row, which gives the mean and the spread of each figure. Within a split,
each row also gives its difference in accuracy from the first row, with a paired bootstrap interval.
"""

import statistics
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastvqa.data.groups import group_indices
from fastvqa.data.hashes import text_and_answer_hashes
from fastvqa.data.questions import Questions
from fastvqa.reliability.interval import INTERVAL_LEVEL
from fastvqa.reliability.metrics import Floats, Outcomes
from fastvqa.settings import Settings

OUT_OF_FOLD = "out of fold"  # in a table, the name of cross-validation's line among the splits
_RESAMPLES = 4000


@dataclass(frozen=True)
class TrainingSetup:
    """How a run was trained, as far as a comparison needs to know."""

    settings: Settings
    chosen: Collection[str]  # the names of the settings that the user chose
    data_name: str
    data_fingerprint: str
    # All else that shaped the run, such as its calibration data, by name. A value is None where it is not known.
    provenance: Mapping[str, Any]

    def differs_only_in_seed(self, other: "TrainingSetup") -> bool:
        """Return whether two runs repeat one experiment under different seeds.

        A part of the provenance that either run does not know counts as equal.
        """
        if self.settings.seed == other.settings.seed or self.data_fingerprint != other.data_fingerprint:
            return False
        if self.settings.replace(seed=0) != other.settings.replace(seed=0):
            return False
        pairs = ((value, other.provenance[name]) for name, value in self.provenance.items())
        return all(ours is None or theirs is None or ours == theirs for ours, theirs in pairs)


@dataclass(frozen=True)
class ScoredRun:
    """A run with its figures on some data."""

    folder: Path
    setup: TrainingSetup
    metrics: dict[str, Any]  # the object of metrics.json
    outcomes: dict[str, Outcomes] = field(default_factory=dict)  # by split; empty if only the metrics are at hand
    history: Sequence[dict[str, Any]] = ()  # the loss and the val accuracy of each epoch
    variant: str = ""  # any flags of `evaluate` that changed how the run answers, each after a space

    @property
    def name(self) -> str:
        """The run's folder, followed by its variant's flags."""
        return f"{self.folder}{self.variant}"


class ScoredFile(NamedTuple):
    """A file of another model's predictions, with its figures."""

    path: Path
    entry: dict[str, Any]  # like that of one split in metrics.json
    outcomes: Outcomes


class Spread(NamedTuple):
    """The mean of one figure over a row's seeds, and its sample standard deviation."""

    mean: float
    std: float | None  # None for one seed


class Difference(NamedTuple):
    """A difference in accuracy, with the ends of its interval at `INTERVAL_LEVEL`."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Row:
    """The figures, on one split, of runs that differ only in their seed.

    Attributes:
        split: The split's name.
        label: The runs' method, and what sets them apart from the other rows.
        seeds: The seed of each run. A file of predictions has none.
        fitted: Whether confidence was fitted on this split, whose figures then flatter the model.
        metrics: Each figure under its path in the split's entry of metrics.json, as in "coverage/0.1".
            Accuracies and rates are fractions, and not percentages.
        difference: The difference in accuracy from the split's first row. It is None for that row itself, and where
            the two were not scored on the same questions.
        interval: The ends of the accuracy's confidence interval, each averaged over the seeds. It is None for figures
            that an earlier release stored.
    """

    split: str
    label: str
    seeds: list[int]
    fitted: bool
    metrics: dict[str, Spread]
    difference: Difference | None
    interval: tuple[float, float] | None = None

    @property
    def split_label(self) -> str:
        """The split's name, marked if confidence was fitted on it."""
        return f"{self.split} (fitted)" if self.fitted else self.split


def scored_entries(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the "splits" of metrics.json, and after them any cross-validation, which has the same figures."""
    if "cross_validation" in metrics:
        return metrics["splits"] | {OUT_OF_FOLD: metrics["cross_validation"]}
    return metrics["splits"]


def compare(runs: Sequence[ScoredRun]) -> list[Row]:
    """Return, for each split in turn, one row for each experiment that was scored on it."""
    experiments = group_by_experiment(runs)
    splits = dict.fromkeys(name for run in runs for name in scored_entries(run.metrics))
    rows = []
    for split in splits:
        scored = {
            label: repeats
            for label, repeats in experiments.items()
            if all(split in scored_entries(run.metrics) for run in repeats)
        }
        if not scored:  # some seeds were calibrated anew, and so lost their cross-validation
            continue
        first = next(iter(scored.values()))
        for label, repeats in scored.items():
            entries = [scored_entries(run.metrics)[split] for run in repeats]
            row = Row(
                split=split,
                label=label,
                seeds=[run.setup.settings.seed for run in repeats],
                fitted=entries[0]["fitted"],
                metrics=_spreads(entries),
                difference=None if repeats is first else _accuracy_difference(first, repeats, split),
                interval=_mean_interval(entries),
            )
            rows.append(row)
    return rows


def compare_files(files: Sequence[ScoredFile], split: str) -> list[Row]:
    """Return a row for each file of predictions, with `split` as the name of their questions."""
    rows = []
    for file in files:
        row = Row(
            split=split,
            label=str(file.path),
            seeds=[],
            fitted=file.entry.get("fitted", False),
            metrics=_spreads([file.entry]),
            difference=None if file is files[0] else _difference_of_files(files[0].outcomes, file.outcomes),
            interval=_mean_interval([file.entry]),
        )
        rows.append(row)
    return rows


def _difference_of_files(first: Outcomes, other: Outcomes) -> Difference | None:
    """Return the difference in accuracy, unless an id stands for two images, as the number of a graded row may."""
    image_of = dict(zip(first.questions.id, first.questions.image, strict=True))
    pairs = zip(other.questions.id, other.questions.image, strict=True)
    if any(image_of.get(identifier, image) != image for identifier, image in pairs):
        return None
    return _paired_difference([first], [other])


def rows_of(splits: dict[str, dict[str, Any]]) -> list[Row]:
    """Return one unlabelled row for each split of a single run, from the "splits" of its metrics.json."""
    return [
        Row(
            split=name,
            label="",
            seeds=[],
            fitted=entry.get("fitted", False),
            metrics=_spreads([entry]),
            difference=None,
            interval=_mean_interval([entry]),
        )
        for name, entry in splits.items()
    ]


def group_by_experiment(runs: Sequence[ScoredRun]) -> dict[str, list[ScoredRun]]:
    """Collect the runs that differ only in their seed, under a label that sets them apart from the other runs."""
    experiments: list[list[ScoredRun]] = []
    for run in runs:
        for repeats in experiments:
            if all(run.setup.differs_only_in_seed(other.setup) for other in repeats):
                repeats.append(run)
                break
        else:
            experiments.append([run])

    setups = [run.setup for run in runs]
    labels = [_label(repeats[0].setup, setups) for repeats in experiments]
    uses = Counter(labels)
    labelled = {}
    for label, repeats in zip(labels, experiments, strict=True):
        if uses[label] > 1:
            label = f"{label} ({repeats[0].folder})"
        labelled[label] = repeats
    return labelled


def _label(setup: TrainingSetup, all_setups: Sequence[TrainingSetup]) -> str:
    """Name the run's method, and those of the user's choices in which some other run differs from it."""
    parts = [setup.settings.method]
    for name in setup.chosen:
        value = getattr(setup.settings, name)
        is_shared = all(getattr(other.settings, name, None) == value for other in all_setups)
        if is_shared or name in ("method", "seed"):
            continue
        if isinstance(value, tuple):
            value = " ".join(map(str, value))
        parts.append(f"{name} {value}")
    if any(other.data_fingerprint != setup.data_fingerprint for other in all_setups):
        parts.append(f"trained on {setup.data_name}")
    return ", ".join(parts)


def _spreads(entries: Sequence[dict[str, Any]]) -> dict[str, Spread]:
    """Summarise each figure that all seeds have. `entries` holds each seed's entry of metrics.json for one split."""
    by_seed = [_numbers_by_path(entry) for entry in entries]
    spreads = {}
    for path in by_seed[0]:
        if all(path in numbers for numbers in by_seed):
            values = [numbers[path] for numbers in by_seed]
            std = statistics.stdev(values) if len(values) > 1 else None
            spreads[path] = Spread(statistics.fmean(values), std)
    return spreads


def _mean_interval(entries: Sequence[dict[str, Any]]) -> tuple[float, float] | None:
    """Average the seeds' intervals. All seeds answer the same questions, so more of them do not narrow it."""
    if not all("accuracy_interval" in entry for entry in entries):
        return None
    lows, highs = zip(*(entry["accuracy_interval"] for entry in entries), strict=True)
    return statistics.fmean(lows), statistics.fmean(highs)


def _numbers_by_path(entry: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """Flatten nested dictionaries, joining their keys with slashes, and keep only the numbers."""
    numbers: dict[str, float] = {}
    for name, value in entry.items():
        if isinstance(value, dict):
            numbers |= _numbers_by_path(value, f"{prefix}{name}/")
        elif type(value) in (int, float):  # isinstance would also take booleans
            numbers[prefix + name] = value
    return numbers


def _accuracy_difference(first: Sequence[ScoredRun], other: Sequence[ScoredRun], split: str) -> Difference | None:
    """Return the accuracy of `other` less that of `first`, or None if their scores cannot be paired by question."""
    if split not in first[0].outcomes or split not in other[0].outcomes:
        return None
    return _paired_difference([run.outcomes[split] for run in first], [run.outcomes[split] for run in other])


def _paired_difference(first: Sequence[Outcomes], other: Sequence[Outcomes]) -> Difference | None:
    """Do the work of `_accuracy_difference`, on the outcomes of each seed."""
    first_questions, first_scores = _sorted_mean_scores(first)
    other_questions, other_scores = _sorted_mean_scores(other)
    if not _are_same_questions(first_questions, other_questions):
        return None
    return paired_bootstrap(other_scores - first_scores, group_indices(first_questions))


def _sorted_mean_scores(repeats: Sequence[Outcomes]) -> tuple[Questions, Floats]:
    """Return the questions in an order that does not depend on their file, and their mean scores over seeds."""
    questions = repeats[0].questions
    sort_keys = list(zip(questions.id.map(str), questions.text, questions.answers, strict=True))
    order = sorted(range(len(questions)), key=sort_keys.__getitem__)
    mean_scores = np.mean([outcomes.score for outcomes in repeats], 0)
    return questions[np.array(order)], mean_scores[order]


def _are_same_questions(first: Questions, second: Questions) -> bool:
    """Return whether two lists agree, place by place, in their ids and the content hashes of text and answers."""
    if first.id.map(str) != second.id.map(str):
        return False
    return np.array_equal(text_and_answer_hashes(first), text_and_answer_hashes(second))


def paired_bootstrap(change: Floats, group: np.ndarray) -> Difference:
    """Return the mean change in score, with its bootstrap interval.

    Questions about related images depend on each other, so whole groups are resampled, and not single questions.

    Args:
        change: [N] each question's score under one model less its score under the other.
        group: [N] each question's group, numbered from 0.
    """
    sums = np.bincount(group, weights=change)
    sizes = np.bincount(group)
    random = np.random.default_rng(0)
    means = []
    for _ in range(_RESAMPLES):
        sample = random.integers(len(sizes), size=len(sizes))
        means.append(sums[sample].sum() / sizes[sample].sum())
    low, high = np.quantile(means, [(1 - INTERVAL_LEVEL) / 2, (1 + INTERVAL_LEVEL) / 2]).tolist()
    return Difference(float(change.mean()), low, high)
