"""What calibration did and what a run promises, as rows for the terminal and the report."""

from typing import Any

from fastvqa.report.tables import percent, split_label
from fastvqa.utils.console import print_table

Metrics = dict[str, Any]
Table = tuple[list[str], list[list[str]]]


def calibration_rows(splits: dict[str, Metrics]) -> Table:
    """Each split's confidence before calibration and after it."""
    formats: dict[str, Any] = {"mean_confidence": percent, "ece": "{:.3f}".format, "auc": percent}
    header = [f"{name} {when}" for name in ("confidence", "ECE", "AUC") for when in ("before", "after")]
    rows = [
        [split_label(name, split), percent(split["accuracy"])]
        + [show(stage[key]) for key, show in formats.items() for stage in (split["uncalibrated"], split)]
        for name, split in splits.items()
    ]
    return ["split", "accuracy", *header], rows


def _verdict(promise: Metrics) -> str:
    if promise["threshold"] is not None:
        return "yes"
    needed = promise["questions_needed"]
    return f"no: takes about {needed:,} questions" if needed else "no: the model errs too often"


def promise_rows(bound: Metrics, splits: dict[str, Metrics]) -> Table:
    """What val promises at each risk, and what each split that was not fitted then shows."""
    tested = {name: split for name, split in splits.items() if not split["fitted"]}
    columns = [(name, key) for name in tested for key in ("coverage", "risk")]
    rows = []
    for risk, promise in bound["promises"].items():
        shares = [promise["coverage"], *(tested[name]["at_risk"][risk][key] for name, key in columns)]
        cells = ["" if promise["threshold"] is None else percent(share) for share in shares]
        rows.append([f"{100 * float(risk):g}%", _verdict(promise), *cells])
    return ["risk", "promised", "coverage", *(f"{name} {key}" for name, key in columns)], rows


def promise_note(bound: Metrics) -> str:
    if bound["lowest"] == 1:
        return "Val supports no promise of risk."
    return (
        f"The lowest risk that val supports is {100 * bound['lowest']:g}%. Each promise is {bound['certainty']:.0%} "
        "certain, and holds only for questions like val's: a shifted split has none."
    )


def print_confidence(bound: Metrics, splits: dict[str, Metrics]) -> None:
    print()
    print_table(*calibration_rows(splits))
    print()
    print_table(*promise_rows(bound, splits), labels=2)
    first, *others = bound["promises"].values()
    print(f"\n{promise_note(bound) if others else first['explanation']}")
