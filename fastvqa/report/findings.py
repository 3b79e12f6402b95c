"""What an owner asks first, answered in sentences: how accurate, whether it uses the images, and what is guaranteed.

The terminal, the HTML pages and the model card all open with these. The inputs are parts of metrics.json, whose
stored form may come from an earlier release and lack some keys.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastvqa.reliability.interval import INTERVAL_LEVEL
from fastvqa.report.comparison import Row, ScoredRun, group_by_experiment
from fastvqa.report.figures import Metrics, risk_text, why_not_guaranteed

_QUESTIONS_OF_ONE = ("How accurate is it?", "Does it use the images?", "What can be guaranteed?")
_QUESTIONS_OF_SEVERAL = ("How accurate are they?", "Do they use the images?", "What can be guaranteed?")
_MIN_SHUFFLE_LOSS = 0.25  # a model that uses the images loses this fraction of its accuracy when they are shuffled
_UNKNOWN_FOR_FILES = "A file of answers cannot show that. Ask the model again with the images shuffled, and compare."
_FITTED = "Val's questions also served to tune the model, so a test split would be fairer."
_SYNTHETIC = "The data is synthetic, so these figures say nothing about real images."


class Reply(NamedTuple):
    """The reply to one of the three questions, for one model."""

    brief: str  # in a few words, such as "62.4%" or "Yes"
    text: str  # in sentences, which also stand alone


class Finding(NamedTuple):
    """One of the three questions, with each model's reply under its label. A lone model's label is empty."""

    question: str
    replies: dict[str, Reply]


class Findings(NamedTuple):
    """The three findings, and sentences on whatever else limits them."""

    findings: list[Finding]
    notes: list[str]


def of_run(metrics: Metrics) -> Findings:
    """Return the findings of one run, from the object of its metrics.json."""
    return _collect({"": _replies_of_run(metrics)}, _notes_of_run(metrics))


def verdict(metrics: Metrics) -> list[str]:
    """Return the text of one run's three replies."""
    return [reply.text for reply in _replies_of_run(metrics)]


def of_runs(runs: Sequence[ScoredRun], rows: Sequence[Row]) -> Findings:
    """Return the findings of each experiment: the runs that differ only in their seed. `rows` compares the runs."""
    replies = {}
    notes = {}
    for label, repeats in group_by_experiment(runs).items():
        own_rows = [row for row in rows if row.label == label]
        row = next((row for row in own_rows if not row.fitted), own_rows[0])
        replies[label] = [_accuracy_of_row(row, rows), _images_of_seeds(repeats, own_rows), _risk_of_seeds(repeats)]
        notes[label] = [
            note for run in repeats for note in [*_main_overlap_notes(run.metrics), *_notes_of_run(run.metrics)]
        ]
        if row.fitted:
            notes[label].append(_FITTED)
    return _collect(replies, _merged_notes(notes))


def of_files(entries: Sequence[Metrics], rows: Sequence[Row]) -> Findings:
    """Return the findings of each file of predictions, from its entry like a split's in metrics.json, and its row."""
    images = Reply("Unknown", _UNKNOWN_FOR_FILES)
    replies = {
        row.label: [_accuracy_of_file(entry, row, rows), images, _risk_of_file(entry, row)]
        for entry, row in zip(entries, rows, strict=True)
    }
    return _collect(replies, notes=[])


def _collect(replies: dict[str, list[Reply]], notes: list[str]) -> Findings:
    """Sort each model's three replies by question. A reply that all models give stands once, with no label."""
    questions = _QUESTIONS_OF_ONE if len(replies) == 1 else _QUESTIONS_OF_SEVERAL
    findings = []
    for index, question in enumerate(questions):
        by_label = {label: own[index] for label, own in replies.items()}
        distinct = set(by_label.values())
        findings.append(Finding(question, {"": distinct.pop()} if len(distinct) == 1 else by_label))
    return Findings(findings, notes)


def _replies_of_run(metrics: Metrics) -> list[Reply]:
    splits = metrics["splits"]
    name = _main_split(metrics)
    return [_accuracy_of_run(metrics), _images(name, splits[name]), _risk(metrics.get("risk"), splits)]


def _main_split(metrics: Metrics) -> str:
    """Return the split that the findings are about: the first that was not fitted, if there is one."""
    splits = metrics["splits"]
    return next((name for name, split in splits.items() if not split["fitted"]), next(iter(splits)))


def _accuracy_of_run(metrics: Metrics) -> Reply:
    """State the accuracy on the main split. Any cross-validation comes first, and replaces a fitted split."""
    name = _main_split(metrics)
    split = metrics["splits"][name]
    folds = metrics.get("cross_validation")
    sentences = []
    if folds:
        sentences.append(
            f"Cross-validated in {folds['folds']} folds on {folds['questions']:,} labelled questions, "
            f"the accuracy is {_accuracy_text(folds['accuracy'], folds.get('accuracy_interval'))}."
        )
    if not (folds and split["fitted"]):
        accuracy = _accuracy_text(split["accuracy"], split.get("accuracy_interval"))
        sentences.append(f"On the {split['questions']:,} questions of {name}, the model's accuracy is {accuracy}.")
        if split.get("accuracy_rare") is not None:
            sentences.append(f"Where the right answer was rare in training, it is {split['accuracy_rare']:.1%}.")
        if split["fitted"]:
            sentences.append(_FITTED)
        sentences += _main_overlap_notes(metrics)
    return Reply(f"{(folds or split)['accuracy']:.1%}", " ".join(sentences))


def _accuracy_text(accuracy: float, interval: Sequence[float] | None) -> str:
    if interval is None:
        return f"{accuracy:.1%}"
    low, high = interval
    return f"{accuracy:.1%} ({INTERVAL_LEVEL:.0%} interval: {low:.1%} to {high:.1%})"


def _accuracy_of_row(row: Row, rows: Sequence[Row]) -> Reply:
    """State a row's accuracy, and how it compares with the first of `rows` on the same split."""
    accuracy = row.metrics["accuracy"].mean
    questions = f"{row.metrics['questions'].mean:,.0f} questions"
    text = f"On {questions} ({row.split}), the accuracy is {_accuracy_text(accuracy, row.interval)}"
    text += f", as the mean of {len(row.seeds)} seeds." if len(row.seeds) > 1 else "."
    if row.difference is not None:
        first = next(other.label for other in rows if other.split == row.split)
        points = f"{abs(100 * row.difference.mean):.1f} points"
        if row.difference.low > 0:
            text += f" That is {points} above {first}, more than the luck of these images explains."
        elif row.difference.high < 0:
            text += f" That is {points} below {first}, more than the luck of these images explains."
        else:
            text += f" These questions show no clear difference from {first}."
    return Reply(f"{accuracy:.1%}", text)


def _accuracy_of_file(entry: Metrics, row: Row, rows: Sequence[Row]) -> Reply:
    brief, text = _accuracy_of_row(row, rows)
    if "abstained" in entry:
        text += f" Left out, since the model abstained: {entry['abstained']:,}."
    if "missing" in entry:
        text += f" Missing answers, which count as wrong except under --partial: {entry['missing']:,}."
    return Reply(brief, text)


def _images(name: str, split: Metrics) -> Reply:
    """Say whether the model uses the images, judged by its accuracy when each question gets another's image."""
    if "accuracy_shuffled_pictures" not in split:
        return Reply("Unknown", "Whether it uses the images was not tested.")
    shuffled = split["accuracy_shuffled_pictures"]
    if shuffled is None:
        return Reply("No", "It has no images to use.")
    accuracy = split["accuracy"]
    loss = accuracy - shuffled
    if loss <= _MIN_SHUFFLE_LOSS * accuracy:
        scores = f"with the images shuffled, it scores {shuffled:.1%} on {name}, against {accuracy:.1%}"
        return Reply("Not much", f"It mostly answers from the question alone: {scores}.")
    fall = f"with them shuffled, its accuracy on {name} falls from {accuracy:.1%} to {shuffled:.1%}"
    standard_error = math.sqrt(accuracy * (1 - accuracy) / split["questions"])
    if loss <= 2 * standard_error:
        return Reply("Unclear", f"There are too few questions to tell whether it uses the images: {fall}.")
    return Reply("Yes", f"It uses the images: {fall}.")


def _images_of_seeds(repeats: Sequence[ScoredRun], rows: Sequence[Row]) -> Reply:
    """Do `_images` on the means over the seeds, which `rows` holds for each split."""
    metrics = repeats[0].metrics
    name = _main_split(metrics)
    row = next(row for row in rows if row.split == name)
    means = {path: figure.mean for path, figure in row.metrics.items()}
    return _images(name, metrics["splits"][name] | means)  # a row keeps only numbers, and None has a meaning here


def _risk(guarantees: Metrics | None, splits: dict[str, Metrics]) -> Reply:
    """State the strictest of the listed guarantees that holds, or say why none does. They come in order of risk."""
    if not guarantees or not guarantees.get("promises"):
        return Reply("Nothing", "It has no risk guarantee.")
    lowest = guarantees["lowest"]
    of_lowest = [f"The lowest rate that can be guaranteed is {risk_text(lowest)}."] if lowest < 1 else []
    for risk, guarantee in guarantees["promises"].items():
        if guarantee["threshold"] is not None:
            rate = risk_text(float(risk))
            sentences = [
                f"An error rate of at most {rate} can be guaranteed, with {guarantees['certainty']:.0%} certainty, "
                f"on questions like val's. Under --risk {risk}, the model answers {guarantee['coverage']:.0%} of them.",
                *_measured_risks(risk, splits),
                *(of_lowest if lowest < float(risk) else []),
            ]
            return Reply(f"At most {rate} errors, answering {guarantee['coverage']:.0%}", " ".join(sentences))
    risk, loosest = list(guarantees["promises"].items())[-1]
    rate = risk_text(float(risk))
    refusal = f"No error rate of {rate} or less can be guaranteed: {why_not_guaranteed(loosest)}."
    return Reply(f"At most {risk_text(lowest)} errors" if of_lowest else "Nothing", " ".join([refusal, *of_lowest]))


def _measured_risks(risk: str, splits: dict[str, Metrics]) -> list[str]:
    """Say how a guarantee fared on the first split that was not fitted, and on any other that exceeded it."""
    unfitted = {name: split for name, split in splits.items() if not split["fitted"] and "at_risk" in split}
    sentences = []
    for index, (name, split) in enumerate(unfitted.items()):
        measured = split["at_risk"][risk]
        if measured["risk"] is None:
            sentences.append(f"On {name} it answered nothing.")
        elif index == 0 or measured["risk"] > float(risk):
            sentences.append(
                f"On {name} it answered {measured['coverage']:.0%}, with an error rate of {measured['risk']:.1%}."
            )
    if any((split["at_risk"][risk]["risk"] or 0) > float(risk) for split in unfitted.values()):
        sentences.append("A split can exceed the rate by chance, or by being unlike val.")
    return sentences


def _risk_of_seeds(repeats: Sequence[ScoredRun]) -> Reply:
    """State the guarantee of the seed that has the weakest, since guarantees cannot be averaged."""
    weakest = max(repeats, key=_lowest_risk)
    brief, text = _risk(weakest.metrics.get("risk"), weakest.metrics["splits"])
    if len(repeats) > 1 and min(map(_lowest_risk, repeats)) < 1:
        text += f" Each seed has its own guarantee, and this is the weakest, of seed {weakest.setup.settings.seed}."
    return Reply(brief, text)


def _lowest_risk(run: ScoredRun) -> float:
    """Return the lowest error rate that a run can guarantee, which is 1 if it can guarantee none."""
    guarantees = run.metrics.get("risk")
    return guarantees["lowest"] if guarantees else 1


def _risk_of_file(entry: Metrics, row: Row) -> Reply:
    if "risk" in entry:
        return _risk(entry["risk"], {row.split: entry})
    if "mean_confidence" in entry:
        return Reply("Nothing yet", "For a guarantee, fit a calibrator with `python -m fastvqa.calibrate`.")
    return Reply("Nothing", "A guarantee needs a confidence or a log-probability for each answer.")


def _notes_of_run(metrics: Metrics) -> list[str]:
    """Return what limits a run's figures, apart from any overlap of its main split."""
    notes = [_SYNTHETIC] if metrics.get("synthetic") else []
    for name, split in metrics["splits"].items():
        is_in_calibration_notes = split["fitted"] and split.get("related_to_training")
        if name != _main_split(metrics) and not is_in_calibration_notes:
            notes += _overlap_notes(name, split)
    return [*notes, *metrics.get("calibration_notes", ())]


def _merged_notes(notes: dict[str, list[str]]) -> list[str]:
    """Give each distinct note once, after the labels of the models that have it, unless all do."""
    merged = []
    for note in dict.fromkeys(note for own in notes.values() for note in own):
        labels = [label for label, own in notes.items() if note in own]
        merged.append(note if len(labels) == len(notes) else f"{'; '.join(labels)}: {note}")
    return merged


def _main_overlap_notes(metrics: Metrics) -> list[str]:
    name = _main_split(metrics)
    return _overlap_notes(name, metrics["splits"][name])


def _overlap_notes(name: str, split: Metrics) -> list[str]:
    """Say so if a split overlaps training, or could not be checked for overlap."""
    notes = []
    overlapping = split.get("related_to_training", 0)
    if overlapping is None:
        notes.append(f"{name} was not checked for overlap: this model no longer knows what it was trained on.")
    elif overlapping:
        notes.append(
            f"{overlapping:,} of the {split['questions']:,} questions of {name} were trained on, or are about "
            "trained images or groups, so its figures may not hold for new images."
        )
    if split.get("groups_unchecked"):
        notes.append(
            f"The groups of {name} were hashed under another key than training's, so only its images were checked "
            "for overlap. A copy of training's patients.key lets the groups be checked too."
        )
    return notes


def learning_curve_notes(metrics: Metrics) -> list[str]:
    """Return a sentence on whether more labels would help, if the run has a learning curve."""
    folds = metrics.get("cross_validation")
    if not folds or not folds["last_gain"]:
        return []
    *_, fewer, more = folds["learning_curve"]
    gain = folds["last_gain"]
    if gain["low"] > 0:
        conclusion = "More labels are likely to help"
    else:
        conclusion = "These images do not show that more labels would help"
    return [
        f"{conclusion}: from {fewer['questions']:,} labels to {more['questions']:,}, the accuracy changes by "
        f"{100 * gain['mean']:+.1f} points ({INTERVAL_LEVEL:.0%} interval: {100 * gain['low']:+.1f} to "
        f"{100 * gain['high']:+.1f})."
    ]
