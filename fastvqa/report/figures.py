"""Every table of figures, for the terminal and for the pages. Each is a choice of columns from the same rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fastvqa.reliability.metrics import COSTS, RISKS
from fastvqa.report.comparison import INTERVAL_LEVEL, Row, Spread, rows_of
from fastvqa.utils.console import Table

Metrics = dict[str, Any]  # as in metrics.json
_LOOKING = 0.25  # the share of its accuracy that a model which uses the pictures loses without them
_ERRORS = {"ECE": "ece", "OC": "oc", "AUC": "auc"}


def percent(value: float | None) -> str:
    return "" if value is None else f"{100 * value:.2f}"


def _cell(figure: Spread | None, path: str) -> str:
    numbers = [number for number in figure or () if number is not None]
    if path.startswith("questions"):
        return "".join(f"{number:,.0f}" for number in numbers[:1])
    is_fraction = path.removeprefix("uncalibrated/") in ("ece", "oc")
    return " ± ".join(f"{number:.3f}" if is_fraction else percent(number) for number in numbers)


def _figures(rows: Sequence[Row], paths: Mapping[str, str]) -> dict[str, list[str]]:
    return {heading: [_cell(row.metrics.get(path), path) for row in rows] for heading, path in paths.items()}


def _table(columns: Mapping[str, Sequence[str]], labels: int = 1) -> Table:
    """Columns that nobody fills are left out."""
    filled = {heading: column for heading, column in columns.items() if any(column)}
    return Table(list(filled), list(zip(*filled.values(), strict=True)), labels)


def _types(rows: Sequence[Row], kind: str) -> dict[str, str]:
    prefix = f"by_{kind}_type/"
    paths = sorted({path for row in rows for path in row.metrics if path.startswith(prefix)})
    return {path.removeprefix(prefix): path for path in paths}


def _few_answer_types(rows: Sequence[Row]) -> dict[str, str]:
    types = _types(rows, "answer")
    return {f"({name})": path for name, path in types.items() if 1 < len(types) <= 4}


def summary_table(rows: Sequence[Row], label: str = "split") -> Table:
    paths = {"questions": "questions", "accuracy": "accuracy"} | _few_answer_types(rows)
    paths |= {"confidence": "mean_confidence"} | _ERRORS
    paths |= {f"C@{risk:.0%}": f"coverage/{risk}" for risk in RISKS} | {f"Φ{cost}": f"phi/{cost}" for cost in COSTS}
    return _table({label: [row.split_label for row in rows]} | _figures(rows, paths))


def comparison_table(rows: Sequence[Row]) -> Table:
    intervals = [[100 * number for number in row.difference or ()] for row in rows]
    columns = {
        "split": [row.split_label for row in rows],
        "run": [row.label for row in rows],
        "seeds": [str(len(row.seeds)) for row in rows],
        **_figures(rows, {"accuracy": "accuracy"}),
        f"difference [{INTERVAL_LEVEL:.0%}]": [
            "{:+.2f} [{:+.2f}, {:+.2f}]".format(*ends) if ends else "" for ends in intervals
        ],
    }
    answered = {f"answered at {risk:.0%}": f"at_risk/{risk}/coverage" for risk in (0.1, 0.2)}
    return _table(columns | _figures(rows, _few_answer_types(rows) | _ERRORS | answered), labels=2)


def type_table(rows: Sequence[Row], kind: str) -> Table:
    """The accuracy on each type of answer or of question and how many there are, with a column for each row."""
    types = _types(rows, kind)
    accuracies, counts = (
        _figures(rows, {name: start + path for name, path in types.items()}) for start in ("", "questions_")
    )
    lines = [
        [name, *(cell and f"{cell} of {count}" for cell, count in zip(accuracies[name], counts[name], strict=True))]
        for name in types
    ]
    return Table([f"{kind} type", *(row.label or row.split_label for row in rows)], lines)


def calibration_table(rows: Sequence[Row]) -> Table:
    """Each split's confidence before calibration and after it."""
    paths = {"accuracy": "accuracy"}
    for name, path in {"confidence": "mean_confidence", "ECE": "ece", "AUC": "auc"}.items():
        paths |= {f"{name} before": f"uncalibrated/{path}", f"{name} after": path}
    return _table({"split": [row.split_label for row in rows]} | _figures(rows, paths))


def guarantee_table(bound: Metrics, splits: dict[str, Metrics]) -> Table:
    """What val promises at each risk, and what each split that was not fitted then shows."""
    columns = [(name, key) for name, split in splits.items() if not split["fitted"] for key in ("coverage", "risk")]
    lines = []
    for risk, promise in bound["promises"].items():
        shares = [promise["coverage"], *(splits[name]["at_risk"][risk][key] for name, key in columns)]
        is_promised = promise["threshold"] is not None
        cells = [percent(share) if is_promised else "" for share in shares]
        lines.append([f"{100 * float(risk):g}%", "yes" if is_promised else _refusal(promise), *cells])
    return Table(["risk", "promised", "coverage", *(f"{name} {key}" for name, key in columns)], lines, labels=2)


def _refusal(promise: Metrics) -> str:
    """Say in a few words why a risk is not promised."""
    if needed := promise["questions_needed"]:
        return f"no: takes about {needed:,} questions"
    return "no: the model errs too often" if promise.get("needs_better_model") else "no: too few questions to tell"


def overlap_notes(run: Metrics) -> list[str]:
    """Return a sentence for each scored split that overlaps training, or that could not be checked."""
    notes = []
    for name, split in run["splits"].items():
        related = split.get("related_to_training", 0)
        if related is None:
            notes.append(f"{name} was not checked for overlap: this model no longer knows what it was trained on.")
        elif related:
            notes.append(
                f"{related:,} of the {split['questions']:,} questions of {name} were trained on, or are about trained "
                "images or groups, so its figures do not hold for new images."
            )
        if split.get("groups_unchecked"):
            notes.append(
                f"The groups of {name} were hashed under another key than training's, so only its images were checked "
                "for overlap. A copy of training's patients.key lets the groups be checked too."
            )
    return notes


def guarantee_note(bound: Metrics) -> str:
    first, *others = bound["promises"].values()
    if not others:
        return first["explanation"]
    if bound["lowest"] == 1:
        return "Val supports no promise of risk."
    return (
        f"The lowest risk that val supports is {100 * bound['lowest']:g}%. Each promise is {bound['certainty']:.0%} "
        "certain. A split whose answers have other frequencies than val's has none."
    )


def describe(run: Metrics) -> str:
    name = run["method"]
    if "members" in run:
        rank = f"rank {run['rank']}" if run["rank"] else "not factorised"
        name += f" ({run['members']} × {run['member']}, {rank})"
    prior = {"train": "", "uniform": ", uniform prior", "estimate": ", estimated prior (transductive)"}[run["prior"]]
    return f"{name} on {run['data']} data, calibration {run['calibration']}{prior}"


def verdict(run: Metrics) -> list[str]:
    """Three sentences: how accurate it is, whether it uses the pictures, and what it can promise."""
    name, split = min(run["splits"].items(), key=lambda pair: pair[1]["fitted"])
    accuracy, shuffled, rare = split["accuracy"], split.get("accuracy_shuffled_pictures"), split.get("accuracy_rare")
    on_rare = "" if rare is None else f", and {rare:.1%} on those with a rare answer"
    related = split.get("related_to_training")
    asked = f"the {split['questions']:,} questions of {name}" + (
        f" ({related:,} related to training)" if related else ""
    )
    first = f"On {asked}, the model's accuracy is {accuracy:.1%}{on_rare}."
    if shuffled is None:
        second = (
            "It has no pictures to use."
            if "accuracy_shuffled_pictures" in split
            else "Its use of pictures is untested."
        )
    elif accuracy - shuffled > max(_LOOKING * accuracy, 2 * math.sqrt(accuracy * (1 - accuracy) / split["questions"])):
        second = f"It uses the pictures: with them shuffled, that falls to {shuffled:.1%}."
    else:
        second = f"It mostly answers from the wording: with the pictures shuffled, it still scores {shuffled:.1%}."
    promises = [(float(risk), promise) for risk, promise in (run["risk"] or {}).get("promises", {}).items()]
    supported = [(risk, promise["coverage"]) for risk, promise in promises if promise["threshold"] is not None]
    if supported:
        risk, coverage = supported[0]
        third = (
            f"It can promise to err at most {100 * risk:g}% of the time, and then answers {coverage:.0%} of val; "
            f"the lowest risk that it can promise is {100 * run['risk']['lowest']:g}%."
        )
    else:
        third = f"It can promise no risk of {100 * promises[-1][0]:g}% or less." if promises else "It promises no risk."
    return [first, second, third]


def run_text(name: object, run: Metrics, with_types: bool = False) -> str:
    skipped = f" ({run['skipped_steps']:,} skipped as not finite)" if run["skipped_steps"] else ""
    steps = f"{run['steps']:,} steps{skipped} in {run['train_seconds']:.1f} s on back end {run['backend']}"
    opening = "\n".join([*verdict(run), *overlap_notes(run), *run.get("calibration_notes", ())])
    return f"{opening}\n\n{name}: {describe(run)}\n  {steps}\n{splits_text(run['splits'], 'split', with_types)}"


def splits_text(splits: dict[str, Metrics], label: str, with_types: bool) -> str:
    rows = rows_of(splits)
    tables = [summary_table(rows, label), *(type_table(rows, kind) for kind in ("answer", "question") if with_types)]
    return "\n".join(f"\n{table}" for table in tables if table.lines)


def confidence_text(bound: Metrics, splits: dict[str, Metrics]) -> str:
    return f"\n{calibration_table(rows_of(splits))}\n\n{guarantee_table(bound, splits)}\n\n{guarantee_note(bound)}"
