"""The charts of the HTML pages. Each function returns an SVG image as a data URI, so that a page needs no files."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fastvqa.reliability import metrics
from fastvqa.reliability.metrics import Outcomes

History = Sequence[dict[str, Any]]  # one run's figures after each epoch, with the epoch's number under "epoch"

_MAX_CURVE_POINTS = 400


def training_curves(histories: Mapping[str, Sequence[History]], key: str, y_label: str) -> str:
    """Plot one figure against the epoch, with a line for each run.

    Args:
        histories: The histories of each experiment's seeds, which share a colour, under its name in the legend.
            If the only name is empty, there is no legend.
        key: The figure's key in a history. Any but "loss" is shown in percent.
        y_label: The label of the vertical axis.
    """
    axes = _new_axes("epoch", y_label)
    for index, (name, seeds) in enumerate(histories.items()):
        for history in seeds:
            epochs = [entry["epoch"] for entry in history]
            values = np.array([entry[key] for entry in history], float)  # None becomes NaN, which leaves a gap
            axes.plot(epochs, values, ".-", color=f"C{index}", label=name if history is seeds[0] else None)
    if any(histories):
        _add_legend(axes)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if key != "loss":
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    return _data_uri(axes)


def reliability_diagram(lines: Mapping[str, Outcomes]) -> str:
    """Plot the fraction of correct answers against their confidence, in bins, with a line for each named entry.

    A dot's size shows the fraction of the questions that lie in its bin.
    """
    axes = _new_axes("confidence", "fraction correct")
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)  # perfect calibration
    for name, outcomes in lines.items():
        assert outcomes.confidence is not None
        bin_fractions, confidence, correct = metrics.reliability_bins(outcomes.confidence, outcomes.correct)
        (line,) = axes.plot(confidence, correct, label=name, linewidth=1)
        axes.scatter(confidence, correct, s=4 + 200 * bin_fractions, color=line.get_color())
    _add_legend(axes)
    return _data_uri(axes)


def risk_coverage(lines: Mapping[str, Outcomes]) -> str:
    """Plot the error rate against the fraction of questions that are answered, the most confident first."""
    axes = _new_axes("coverage", "risk")
    for name, outcomes in lines.items():
        assert outcomes.confidence is not None
        coverage, risk = metrics.risk_coverage(outcomes.confidence, outcomes.score)
        shown = np.unique(np.linspace(0, len(risk) - 1, _MAX_CURVE_POINTS).astype(int))
        axes.plot(coverage[shown], risk[shown], label=name)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    _add_legend(axes)
    return _data_uri(axes)


def over_rank(ranks: Sequence[float], values: Sequence[float], chosen: int, y_label: str) -> str:
    """Plot a figure against the ranks that were tried for the last layers, and mark the one that was chosen."""
    axes = _new_axes("rank", y_label)
    axes.semilogx(ranks, values, ".-", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(chosen, color="grey", linestyle="--", linewidth=1, label=f"chosen: {chosen}")
    _add_legend(axes)
    return _data_uri(axes)


def learning_curve(questions: Sequence[int], accuracies: Sequence[float]) -> str:
    """Plot the accuracy on unseen images against the number of labelled questions that a model was given."""
    axes = _new_axes("labelled questions", "accuracy")
    axes.plot(questions, accuracies, "o-")
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    return _data_uri(axes)


def _new_axes(x_label: str, y_label: str) -> Axes:
    figure = Figure(figsize=(4.8, 3.3))
    figure.subplots_adjust(left=0.17, right=0.97, bottom=0.15, top=0.97)
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _add_legend(axes: Axes) -> None:
    for text in axes.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)  # a user's name may hold dollar signs


def _data_uri(axes: Axes) -> str:
    """Render the chart as SVG. A fixed salt and no date make the same chart give the same bytes."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "fastvqa"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
