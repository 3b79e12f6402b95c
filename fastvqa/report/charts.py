"""The report's charts, as SVG images."""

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

History = Sequence[dict[str, Any]]  # an entry for each epoch


def _axes(x: str, y: str) -> Axes:
    figure = Figure(figsize=(4.8, 3.3))
    figure.subplots_adjust(left=0.17, right=0.97, bottom=0.15, top=0.97)
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _image(axes: Axes) -> str:
    svg, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": "fastvqa"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _legend(axes: Axes) -> None:
    for text in axes.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)  # a user's name may hold dollar signs


def curves(histories: Mapping[str, Sequence[History]], name: str, label: str) -> str:
    """The histories under one key share a colour."""
    axes = _axes("epoch", label)
    for index, (key, seeds) in enumerate(histories.items()):
        for history in seeds:
            epochs, values = [epoch["epoch"] for epoch in history], np.array([epoch[name] for epoch in history], float)
            axes.plot(epochs, values, ".-", color=f"C{index}", label=key if history is seeds[0] else None)
    if any(histories):
        _legend(axes)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if name != "loss":
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    return _image(axes)


def reliability(splits: dict[str, Outcomes]) -> str:
    axes = _axes("confidence", "share correct")
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
    for name, outcomes in splits.items():
        assert outcomes.confidence is not None
        share, stated, observed = metrics.reliability_bins(outcomes.confidence, outcomes.correct)
        (line,) = axes.plot(stated, observed, label=name, linewidth=1)
        axes.scatter(stated, observed, s=4 + 200 * share, color=line.get_color())
    _legend(axes)
    return _image(axes)


def risk_coverage(splits: dict[str, Outcomes]) -> str:
    axes = _axes("coverage", "risk")
    for name, outcomes in splits.items():
        assert outcomes.confidence is not None
        coverage, risk = metrics.risk_coverage(outcomes.confidence, outcomes.score)
        shown = np.unique(np.linspace(0, len(risk) - 1, 400).astype(int))
        axes.plot(coverage[shown], risk[shown], label=name)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    _legend(axes)
    return _image(axes)


def over_rank(trials: Sequence[Sequence[float]], chosen: int, column: int, label: str) -> str:
    axes = _axes("rank", label)
    axes.semilogx([trial[0] for trial in trials], [trial[column] for trial in trials], ".-", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(chosen, color="grey", linestyle="--", linewidth=1, label=f"chosen: {chosen}")
    _legend(axes)
    return _image(axes)
