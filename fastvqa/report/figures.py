"""A run's figures as tables, for the terminal, the HTML pages and the model card. `meanings` explains their headings.

The inputs are parts of metrics.json, or `Row`s that are made from them. A row's figures go by their path in a split's
entry, as in "coverage/0.1". A risk guarantee is a threshold, tested on val, above which the error rate stays within a
bound. Its JSON key is "promises".
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fastvqa.reliability.interval import INTERVAL_LEVEL
from fastvqa.reliability.metrics import COSTS, RISKS
from fastvqa.report import meanings
from fastvqa.report.comparison import Difference, Row, Spread
from fastvqa.utils.console import Table

Metrics = dict[str, Any]  # the object of metrics.json, or one of the objects in it

_MAX_TYPE_COLUMNS = 4  # answer types that may each have a column in a summary
_ERROR_COLUMNS = {"ECE": "ece", "OC": "oc", "AUC": "auc"}
_METHOD_NAMES = {"adavqa": "AdaVQA", "rmlvqa": "RMLVQA", "glen": "GLEN"}
_PRIOR_NAMES = {"uniform": "uniform", "estimate": "estimated (transductive)"}


def summary_table(rows: Sequence[Row]) -> Table:
    """Return a line for each figure that the rows have, with a column for each row and then the figure's meaning."""
    figures = _figure_columns(rows, {"questions": "questions"}) | _accuracy_columns(rows)
    paths = _answer_type_columns(rows)
    paths |= {"confidence": "mean_confidence"}
    paths |= _ERROR_COLUMNS
    paths |= {f"C@{risk:.0%}": f"coverage/{risk}" for risk in RISKS}
    paths |= {f"Φ{cost}": f"phi/{cost}" for cost in COSTS}
    figures |= _figure_columns(rows, paths)
    lines = [[name, *cells, meanings.meaning(name)] for name, cells in figures.items() if any(cells)]
    return Table(["figure", *(row.split_label for row in rows), "meaning"], lines, ends_in_text=True)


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
    coverages = {f"answered at {risk:.0%}": f"at_risk/{risk}/coverage" for risk in meanings.COMPARED_RISKS}
    columns |= _figure_columns(rows, _answer_type_columns(rows) | _ERROR_COLUMNS | coverages)
    return _table(columns, labels=2)


def comparison_parts(rows: Sequence[Row]) -> list[Table]:
    """Return `comparison_table` in parts that fit a screen: the figures of accuracy, and any of confidence."""
    table = comparison_table(rows)
    if "ECE" not in table.header:
        return [table]
    column = table.header.index("ECE")
    accuracy = [cells[:column] for cells in (table.header, *table.lines)]
    confidence = [[*cells[: table.labels], *cells[column:]] for cells in (table.header, *table.lines)]
    return [Table(header, lines, table.labels) for header, *lines in (accuracy, confidence)]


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
        line = [risk_text(float(risk))]
        if guarantee["threshold"] is None:
            line.append(f"no: {why_not_guaranteed(guarantee)}")
            line += [""] * (len(header) - len(line))
        else:
            line += ["yes", percent(guarantee["coverage"])]
            for name in unfitted:
                measured = splits[name]["at_risk"][risk]
                line += [percent(measured["coverage"]), percent(measured["risk"])]
        lines.append(line)
    return Table(header, lines, labels=2)


def why_not_guaranteed(guarantee: Metrics) -> str:
    """Say in a few words why a risk has no threshold."""
    if guarantee["questions_needed"]:
        return f"val needs about {guarantee['questions_needed']:,} questions"
    if guarantee.get("needs_better_model"):
        return "the model errs too often"
    return "val has too few independent images to tell"


def percent(fraction: float | None) -> str:
    """Return the fraction in percent with two decimals and no sign, or an empty string for None."""
    return "" if fraction is None else f"{100 * fraction:.2f}"


def risk_text(risk: float) -> str:
    """Return a risk in percent, with no needless digit."""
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


def describe(metrics: Metrics) -> str:
    """Return one line that names the run's method, its data, its calibration and any correction of the prior."""
    method = method_name(metrics["method"])
    if "members" in metrics:
        rank = f"rank {metrics['rank']}" if metrics["rank"] else "not factorised"
        method += f" ({metrics['members']} × {method_name(metrics['member'])}, {rank})"
    description = f"Method: {method}. Data: {metrics['data']}. Calibration: {metrics['calibration']}."
    if metrics["prior"] != "train":
        description += f" Answer prior: {_PRIOR_NAMES[metrics['prior']]}."
    return description


def describe_training(metrics: Metrics) -> str:
    """Return a sentence on how long the run trained, and on what."""
    steps = f"{metrics['steps']:,} steps"
    if metrics["skipped_steps"]:
        steps += f" ({metrics['skipped_steps']:,} skipped as not finite)"
    return f"Training took {steps} and {metrics['train_seconds']:.1f} s on back end {metrics['backend']}."


def method_name(method: str) -> str:
    """Return a method's name as its paper spells it."""
    return _METHOD_NAMES.get(method, method)


def guarantee_note(guarantees: Metrics) -> str:
    """Return the sentences that go under `guarantee_table`."""
    listed = list(guarantees["promises"].values())
    if len(listed) == 1:  # the user asked about this one risk
        return listed[0]["explanation"]
    if guarantees["lowest"] == 1:
        return "Val supports no risk guarantee."
    return (
        f"Each guarantee holds with {guarantees['certainty']:.0%} certainty. None applies to a split whose answers "
        "have other frequencies than val's."
    )
