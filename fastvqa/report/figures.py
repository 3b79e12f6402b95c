"""A run's figures as tables and as sentences, for the terminal, the HTML pages and the model card.

The inputs are parts of metrics.json, or `Row`s that are made from them. A row's figures go by their path in a split's
entry, as in "coverage/0.1". The terms in the headings:

- Coverage is the fraction of questions that the model answers, and risk the error rate among those answers.
- ECE is the expected calibration error, OC the mean confidence of wrong answers, and AUC the area under the
  risk–coverage curve.
- C@R is the largest coverage at risk R, found with hindsight. Φc is the effective reliability if an error costs c.
- A risk guarantee is a threshold, tested on val, above which the risk stays within a bound. Its JSON key is "promises".
- A split is "fitted" if the confidence was fitted on it, so that its figures flatter the model.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fastvqa.reliability.interval import INTERVAL_LEVEL
from fastvqa.reliability.metrics import COSTS, RISKS
from fastvqa.report.comparison import Difference, Row, Spread, rows_of, scored_entries
from fastvqa.utils.console import Table

Metrics = dict[str, Any]  # the object of metrics.json, or one of the objects in it

_MIN_SHUFFLE_LOSS = 0.25  # a model that uses the images loses this fraction of its accuracy when they are shuffled
_MAX_TYPE_COLUMNS = 4  # answer types that may each have a column in a summary
_COMPARED_RISKS = (0.1, 0.2)  # at which a comparison shows the coverage
_ERROR_COLUMNS = {"ECE": "ece", "OC": "oc", "AUC": "auc"}
_METHOD_NAMES = {"adavqa": "AdaVQA", "rmlvqa": "RMLVQA", "glen": "GLEN"}
_PRIOR_NAMES = {"uniform": "uniform", "estimate": "estimated (transductive)"}


def run_text(name: object, metrics: Metrics, with_types: bool = False) -> str:
    """Return what `train` and `evaluate` print for one run: its verdict, any warnings, and its tables."""
    steps = f"{metrics['steps']:,} steps"
    if metrics["skipped_steps"]:
        steps += f" ({metrics['skipped_steps']:,} skipped as not finite)"
    lines = [
        *verdict(metrics),
        *learning_curve_notes(metrics),
        *overlap_notes(metrics),
        *metrics.get("calibration_notes", ()),
        "",
        run_heading(name, metrics),
        f"  {steps} in {metrics['train_seconds']:.1f} s on back end {metrics['backend']}",
        splits_text(scored_entries(metrics), "split", with_types),
    ]
    return "\n".join(lines)


def splits_text(splits: dict[str, Metrics], label: str, with_types: bool) -> str:
    """Return the summary table of the splits as text, with `label` as the heading of their names.

    Under `with_types`, tables of the accuracy by answer type and by question type follow.
    """
    rows = rows_of(splits)
    tables = [summary_table(rows, label)]
    if with_types:
        tables += [type_table(rows, "answer"), type_table(rows, "question")]
    return "\n".join(f"\n{table}" for table in tables if table.lines)


def confidence_text(guarantees: Metrics, splits: dict[str, Metrics]) -> str:
    """Return the tables of calibration and of risk guarantees as text. `guarantees` is "risk" in metrics.json."""
    parts = [calibration_table(rows_of(splits)), guarantee_table(guarantees, splits), guarantee_note(guarantees)]
    return "\n" + "\n\n".join(map(str, parts))


def summary_table(rows: Sequence[Row], label: str = "split") -> Table:
    """Return the main figures of each split, with `label` as the heading of the splits' names."""
    columns = {label: [row.split_label for row in rows]}
    columns |= _figure_columns(rows, {"questions": "questions"})
    columns |= _accuracy_columns(rows)
    paths = _answer_type_columns(rows)
    paths |= {"confidence": "mean_confidence"}
    paths |= _ERROR_COLUMNS
    paths |= {f"C@{risk:.0%}": f"coverage/{risk}" for risk in RISKS}
    paths |= {f"Φ{cost}": f"phi/{cost}" for cost in COSTS}
    return _table(columns | _figure_columns(rows, paths))


def comparison_table(rows: Sequence[Row]) -> Table:
    """Return the table that compares runs or files of predictions, with a line for each row."""
    columns = {"split": [row.split_label for row in rows]}
    if any(row.seeds for row in rows):
        columns["run"] = [row.label for row in rows]
        columns["seeds"] = [str(len(row.seeds)) for row in rows]
    else:
        columns["predictions"] = [row.label for row in rows]
        columns |= _figure_columns(rows, {"questions": "questions"})
    columns |= {
        **_accuracy_columns(rows),
        f"difference [{INTERVAL_LEVEL:.0%}]": [_difference_cell(row.difference) for row in rows],
    }
    coverages = {f"answered at {risk:.0%}": f"at_risk/{risk}/coverage" for risk in _COMPARED_RISKS}
    columns |= _figure_columns(rows, _answer_type_columns(rows) | _ERROR_COLUMNS | coverages)
    return _table(columns, labels=2)


def type_table(rows: Sequence[Row], kind: str) -> Table:
    """Return a line for each type and a column for each row, with cells such as "61.50 of 200" questions.

    `kind` is "answer" for the answer types, or "question" for the question types.
    """
    lines = []
    for name, path in _type_paths(rows, kind).items():
        line = [name]
        for row in rows:
            accuracy = _figure_cell(row, path)
            count = _figure_cell(row, f"questions_{path}")
            line.append(f"{accuracy} of {count}" if accuracy else "")
        lines.append(line)
    return Table([f"{kind} type", *(row.label or row.split_label for row in rows)], lines)


def calibration_table(rows: Sequence[Row]) -> Table:
    """Return each split's accuracy, and its figures of confidence before calibration and after it."""
    paths = {"accuracy": "accuracy"}
    for name, path in {"confidence": "mean_confidence", "ECE": "ece", "AUC": "auc"}.items():
        paths[f"{name} before"] = f"uncalibrated/{path}"
        paths[f"{name} after"] = path
    return _table({"split": [row.split_label for row in rows]} | _figure_columns(rows, paths))


def guarantee_table(guarantees: Metrics, splits: dict[str, Metrics]) -> Table:
    """Return, for each risk, whether it is guaranteed and the coverage on val. `guarantees` is "risk" in metrics.json.

    Further columns give the coverage and the risk that were then measured on each split that was not fitted.
    """
    unfitted = [name for name, split in splits.items() if not split["fitted"]]
    header = ["risk", "guaranteed", "coverage"]
    for name in unfitted:
        header += [f"{name} coverage", f"{name} risk"]
    lines = []
    for risk, guarantee in guarantees["promises"].items():
        line = [_risk_text(float(risk))]
        if guarantee["threshold"] is None:
            line.append(f"no: {_why_not_guaranteed(guarantee)}")
            line += [""] * (len(header) - len(line))
        else:
            line += ["yes", percent(guarantee["coverage"])]
            for name in unfitted:
                measured = splits[name]["at_risk"][risk]
                line += [percent(measured["coverage"]), percent(measured["risk"])]
        lines.append(line)
    return Table(header, lines, labels=2)


def _why_not_guaranteed(guarantee: Metrics) -> str:
    """Say in a few words why a risk has no threshold."""
    if guarantee["questions_needed"]:
        return f"val needs about {guarantee['questions_needed']:,} questions"
    if guarantee.get("needs_better_model"):
        return "the model errs too often"
    return "val has too few independent images to tell"


def percent(fraction: float | None) -> str:
    """Return the fraction in percent with two decimals and no sign, or an empty string for None."""
    return "" if fraction is None else f"{100 * fraction:.2f}"


def _risk_text(risk: float) -> str:
    return f"{100 * risk:g}%"


def _table(columns: Mapping[str, Sequence[str]], labels: int = 1) -> Table:
    """Make a table of the columns that are not empty. The first `labels` hold names, and not figures."""
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    return Table(list(filled), list(zip(*filled.values(), strict=True)), labels)


def _figure_columns(rows: Sequence[Row], paths: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the cells of each column, given the path of each heading's figure."""
    return {heading: [_figure_cell(row, path) for row in rows] for heading, path in paths.items()}


def _accuracy_columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Return the cells of the accuracy, and those of its confidence interval."""
    intervals = [f"[{percent(row.interval[0])}, {percent(row.interval[1])}]" if row.interval else "" for row in rows]
    return _figure_columns(rows, {"accuracy": "accuracy"}) | {f"{INTERVAL_LEVEL:.0%} interval": intervals}


def _figure_cell(row: Row, path: str) -> str:
    """Format one figure of the row, with any spread over seeds. The cell is empty if the row lacks the figure."""
    figure: Spread | None = row.metrics.get(path)
    if figure is None:
        return ""
    if path.startswith("questions"):  # a count, which is the same under every seed
        return f"{figure.mean:,.0f}"
    is_fraction = path.removeprefix("uncalibrated/") in ("ece", "oc")  # as the field quotes them
    as_text = "{:.3f}".format if is_fraction else percent
    spread = as_text(figure.std or 0)
    if float(spread) == 0:  # seeds often agree on a few questions, and "± 0.00" would read as certainty
        return as_text(figure.mean)
    return f"{as_text(figure.mean)} ± {spread}"


def _difference_cell(difference: Difference | None) -> str:
    if difference is None:
        return ""
    return f"{100 * difference.mean:+.2f} [{100 * difference.low:+.2f}, {100 * difference.high:+.2f}]"


def _type_paths(rows: Sequence[Row], kind: str) -> dict[str, str]:
    """Return the path of the accuracy on each answer type or question type that any row has, by the type's name."""
    prefix = f"by_{kind}_type/"
    paths = sorted({path for row in rows for path in row.metrics if path.startswith(prefix)})
    return {path.removeprefix(prefix): path for path in paths}


def _answer_type_columns(rows: Sequence[Row]) -> dict[str, str]:
    """Return a heading and a path for each answer type, or nothing if there is only one or there are too many."""
    types = _type_paths(rows, "answer")
    if not 1 < len(types) <= _MAX_TYPE_COLUMNS:
        return {}
    return {f"({name})": path for name, path in types.items()}


def run_heading(name: object, metrics: Metrics) -> str:
    """Return the run's name, with its description on a second line."""
    return f"{name}\n  {describe(metrics)}"


def describe(metrics: Metrics) -> str:
    """Return one line that names the run's method, its data, its calibration and any correction of the prior."""
    method = _method_name(metrics["method"])
    if "members" in metrics:
        rank = f"rank {metrics['rank']}" if metrics["rank"] else "not factorised"
        method += f" ({metrics['members']} × {_method_name(metrics['member'])}, {rank})"
    description = f"Method: {method}. Data: {metrics['data']}. Calibration: {metrics['calibration']}."
    if metrics["prior"] != "train":
        description += f" Answer prior: {_PRIOR_NAMES[metrics['prior']]}."
    return description


def _method_name(method: str) -> str:
    return _METHOD_NAMES.get(method, method)


def verdict(metrics: Metrics) -> list[str]:
    """Return three sentences: how accurate the model is, whether it uses the images, and what risk it guarantees.

    The first two are about the first split that was not fitted, if there is one. Any cross-validation leads the first
    sentence, and takes the place of a fitted split.
    """
    splits = metrics["splits"]
    unfitted = [name for name, split in splits.items() if not split["fitted"]]
    name = unfitted[0] if unfitted else next(iter(splits))
    accuracies = []
    if folds := metrics.get("cross_validation"):
        accuracies.append(
            f"Cross-validated in {folds['folds']} folds on {folds['questions']:,} labelled questions, "
            f"the accuracy is {_accuracy_text(folds)}."
        )
    if unfitted or not folds:
        accuracies.append(_accuracy_sentence(name, splits[name]))
    return [" ".join(accuracies), _image_sentence(name, splits[name]), _risk_sentence(metrics["risk"])]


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


def _accuracy_sentence(name: str, split: Metrics) -> str:
    sentence = f"On the {split['questions']:,} questions of {name}"
    if split.get("related_to_training"):
        sentence += f" ({split['related_to_training']:,} of which overlap training)"
    sentence += f", the model's accuracy is {_accuracy_text(split)}"
    if split.get("accuracy_rare") is not None:
        sentence += f", and {split['accuracy_rare']:.1%} on those with a rare answer"
    return sentence + "."


def _accuracy_text(entry: Metrics) -> str:
    """Return the accuracy with its interval, which the stored figures of an earlier release lack."""
    text = f"{entry['accuracy']:.1%}"
    if "accuracy_interval" in entry:
        low, high = entry["accuracy_interval"]
        text += f" ({INTERVAL_LEVEL:.0%} interval: {low:.1%} to {high:.1%})"
    return text


def _image_sentence(name: str, split: Metrics) -> str:
    """Say whether the model uses the images, judged by its accuracy when each question gets another's image.

    It gives the split's own accuracy too, since the sentence before it may be about cross-validation.
    """
    if "accuracy_shuffled_pictures" not in split:
        return "Whether it uses the images was not tested."
    shuffled = split["accuracy_shuffled_pictures"]
    if shuffled is None:
        return "It has no images to use."
    accuracy = split["accuracy"]
    loss = accuracy - shuffled
    if loss <= _MIN_SHUFFLE_LOSS * accuracy:
        return (
            "It mostly answers from the question alone: with the images shuffled, "
            f"it scores {shuffled:.1%} on {name}, against {accuracy:.1%}."
        )
    fall = f"with them shuffled, its accuracy on {name} falls from {accuracy:.1%} to {shuffled:.1%}"
    standard_error = math.sqrt(accuracy * (1 - accuracy) / split["questions"])
    if loss <= 2 * standard_error:
        return f"There are too few questions to tell whether it uses the images: {fall}."
    return f"It uses the images: {fall}."


def _risk_sentence(guarantees: Metrics | None) -> str:
    """State the strictest of the listed guarantees that holds, or say why none does. They come in order of risk."""
    if not guarantees or not guarantees.get("promises"):
        return "It has no risk guarantee."
    for risk, guarantee in guarantees["promises"].items():
        if guarantee["threshold"] is not None:
            return (
                f"An error rate of at most {_risk_text(float(risk))} can be guaranteed, with the model answering "
                f"{guarantee['coverage']:.0%} of val; the lowest that can be guaranteed is "
                f"{_risk_text(guarantees['lowest'])}."
            )
    risk, loosest = list(guarantees["promises"].items())[-1]
    return f"No error rate of {_risk_text(float(risk))} or less can be guaranteed: {_why_not_guaranteed(loosest)}."


def guarantee_note(guarantees: Metrics) -> str:
    """Return the sentences that go under `guarantee_table`."""
    listed = list(guarantees["promises"].values())
    if len(listed) == 1:  # the user asked about this one risk
        return listed[0]["explanation"]
    if guarantees["lowest"] == 1:
        return "Val supports no risk guarantee."
    return (
        f"The lowest risk that val supports is {_risk_text(guarantees['lowest'])}. Each guarantee holds with "
        f"{guarantees['certainty']:.0%} certainty. None applies to a split whose answers have other frequencies "
        "than val's."
    )


def overlap_notes(metrics: Metrics) -> list[str]:
    """Return a sentence for each scored split that overlaps training, or that could not be checked for overlap."""
    notes = []
    for name, split in metrics["splits"].items():
        overlapping = split.get("related_to_training", 0)
        if overlapping is None:
            notes.append(f"{name} was not checked for overlap: this model no longer knows what it was trained on.")
        elif overlapping:
            notes.append(
                f"{overlapping:,} of the {split['questions']:,} questions of {name} were trained on, or are about "
                "trained images or groups, so its figures do not hold for new images."
            )
        if split.get("groups_unchecked"):
            notes.append(
                f"The groups of {name} were hashed under another key than training's, so only its images were checked "
                "for overlap. A copy of training's patients.key lets the groups be checked too."
            )
    return notes
