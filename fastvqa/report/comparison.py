"""Runs side by side: one row for those that differ only in seed, and each row's paired difference from the first."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastvqa.data.hashes import group_indices
from fastvqa.data.question import Question
from fastvqa.reliability.metrics import Floats, Outcomes
from fastvqa.runs.config import RunConfig

LEVEL, _RESAMPLES = 0.95, 4000


@dataclass(frozen=True)
class ScoredRun:
    folder: Path
    record: RunConfig
    metrics: dict[str, Any]  # the object of metrics.json
    outcomes: dict[str, Outcomes] = field(default_factory=dict)  # by split; empty if only the metrics are at hand
    history: Sequence[dict[str, Any]] = ()
    variant: str = ""  # the flags, each after a space, under which it answered otherwise than it was trained to

    @property
    def name(self) -> str:
        return f"{self.folder}{self.variant}"


class Spread(NamedTuple):
    mean: float
    std: float | None  # the sample standard deviation over seeds; None for one seed


class Difference(NamedTuple):
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Row:
    split: str
    label: str
    seeds: list[int]
    fitted: bool  # whether confidence was fitted on this split
    metrics: dict[str, Spread]  # fractions, by their path in a split's entry of metrics.json, as in "coverage/0.1"
    difference: Difference | None  # in accuracy, from the split's first row; None if their questions differ

    @property
    def split_label(self) -> str:
        return f"{self.split} (fitted)" if self.fitted else self.split


def group_by_seed(runs: Sequence[ScoredRun]) -> dict[str, list[ScoredRun]]:
    """Runs that differ only in seed, under a label that says how they differ from the others."""
    groups: list[list[ScoredRun]] = []
    for run in runs:
        alike = (group for group in groups if all(run.record.differs_only_in_seed(other.record) for other in group))
        if group := next(alike, None):
            group.append(run)
        else:
            groups.append([run])
    labels = [_label(group[0], runs) for group in groups]
    repeats = Counter(labels)
    return {
        label if repeats[label] == 1 else f"{label} ({group[0].folder})": group
        for label, group in zip(labels, groups, strict=True)
    }


def _label(run: ScoredRun, runs: Sequence[ScoredRun]) -> str:
    """The method, and those of the user's choices in which another run differs."""
    record, parts = run.record, [run.record.settings.method]
    for name in record.given:
        value = getattr(record.settings, name)
        if name not in ("method", "seed") and any(getattr(r.record.settings, name, None) != value for r in runs):
            parts.append(f"{name} {' '.join(map(str, value)) if isinstance(value, tuple) else value}")
    if any(other.record.data.fingerprint != record.data.fingerprint for other in runs):
        parts.append(f"trained on {record.data.name}")
    return ", ".join(parts)


def compare(runs: Sequence[ScoredRun]) -> list[Row]:
    groups, rows = group_by_seed(runs), []
    for split in dict.fromkeys(name for run in runs for name in run.metrics["splits"]):
        scored = {label: group for label, group in groups.items() if split in group[0].metrics["splits"]}
        first = next(iter(scored.values()))
        for label, group in scored.items():
            entries = [run.metrics["splits"][split] for run in group]
            seeds = [run.record.settings.seed for run in group]
            difference = None if group is first else _difference(first, group, split)
            rows.append(Row(split, label, seeds, entries[0]["fitted"], _spreads(entries), difference))
    return rows


def rows_of(splits: dict[str, dict[str, Any]]) -> list[Row]:
    """For the splits of one run, as metrics.json has them."""
    return [Row(name, "", [], entry.get("fitted", False), _spreads([entry]), None) for name, entry in splits.items()]


def _numbers(entry: dict[str, Any], prefix: str = "") -> dict[str, float]:
    numbers: dict[str, float] = {}
    for name, value in entry.items():
        if isinstance(value, dict):
            numbers |= _numbers(value, f"{prefix}{name}/")
        elif type(value) in (int, float):
            numbers[prefix + name] = value
    return numbers


def _spreads(entries: Sequence[dict[str, Any]]) -> dict[str, Spread]:
    by_seed = [_numbers(entry) for entry in entries]
    shared = {name: [seed[name] for seed in by_seed] for name in by_seed[0] if all(name in seed for seed in by_seed)}
    return {
        name: Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)
        for name, values in shared.items()
    }


def _difference(first: Sequence[ScoredRun], other: Sequence[ScoredRun], split: str) -> Difference | None:
    if not (first[0].outcomes and other[0].outcomes):
        return None

    def in_order(group: Sequence[ScoredRun]) -> tuple[list[Question], Floats]:
        """The questions by their ids and words, and each one's mean score over the seeds."""
        questions = group[0].outcomes[split].questions
        order = sorted(range(len(questions)), key=lambda row: key(questions[row]))
        return [questions[row] for row in order], np.mean([run.outcomes[split].score for run in group], 0)[order]

    def key(question: Question) -> tuple[Any, ...]:
        return str(question.id), question.text, question.answers

    (questions, before), (others, after) = in_order(first), in_order(other)
    if list(map(key, questions)) != list(map(key, others)):
        return None
    return paired_bootstrap(after - before, group_indices(questions))


def paired_bootstrap(change: Floats, cluster: np.ndarray) -> Difference:
    """The mean of each question's `change` in score. A cluster's questions go together, so clusters are resampled."""
    sums, sizes = np.bincount(cluster, weights=change), np.bincount(cluster)
    random = np.random.default_rng(0)
    samples = (random.integers(len(sizes), size=len(sizes)) for _ in range(_RESAMPLES))
    means = [sums[sample].sum() / sizes[sample].sum() for sample in samples]
    low, high = np.quantile(means, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
    return Difference(float(change.mean()), low, high)
