"""`python -m bench.tables RESULTS.json`: writes the saved results into the manual, as tables and plots."""

import argparse
import json
import re
import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # one benchmark's results, as conftest.py saves them
DOCS = Path(__file__).parents[1] / "docs"
# What the page opens with: a description, the job's name, and the start of its size.
HEADLINES = [
    ("Encoding images in int8, against ONNX Runtime's int8", "encoding in int8, beside ONNX Runtime", ""),
    ("Encoding images in int8, against OpenVINO's int8", "encoding in int8, beside OpenVINO", ""),
    ("RMLVQA training step, shuffled batches", "rmlvqa step, shuffled", "B=512"),
    ("RMLVQA training step, batches grouped by image", "rmlvqa step, grouped", "B=512"),
    ("GLEN training step, three members", "glen step, shuffled", "B="),
    ("RMLVQA training step, `small` preset", "rmlvqa step, small preset", "B="),
    ("RMLVQA evaluation", "rmlvqa evaluation", "B=512"),
    ("Angular-margin loss", "angular_margin_cross_entropy", "B=512 M=1024 C=3129"),
    ("Linear cross-entropy", "linear_cross_entropy", "B=256 M=256 C=100000"),
    ("Softmax of a low-rank ensemble", "lowrank_ensemble_softmax", "E=3 B=512 M=1024 C=3129 R=64"),
    ("χ² weights", "chi2_dro_weights", "3×512"),
]


def replace_block(page: Path, name: str, lines: list[str]) -> None:
    """Rewrite what stands between <!-- name --> and <!-- /name --> in a page."""
    block = f"<!-- {name} -->\n" + "\n".join(lines) + f"\n<!-- /{name} -->"
    text, found = re.subn(f"<!-- {name} -->.*?<!-- /{name} -->", lambda _: block, page.read_text(), flags=re.S)
    if not found:
        raise SystemExit(f"{page} has no block <!-- {name} -->")
    page.write_text(text)


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Return the lines of a Markdown table."""
    return ["| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows]]


def plus_minus(mean: float, deviation: float, scale: int = 1, digits: int = 3) -> str:
    """Format a mean and a deviation, both multiplied by `scale`."""
    return f"{scale * mean:.{digits}f} ± {scale * deviation:.{digits}f}"


def over_seeds(values: Sequence[float], scale: int = 1, digits: int = 3) -> str:
    """Format the mean and the standard deviation of one value for each seed."""
    return plus_minus(statistics.fmean(values), statistics.stdev(values), scale, digits)


def rounded(results: Any) -> Any:
    """Return a copy of JSON data with five decimals, which keeps the files of results short."""
    return json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 5))


def _ms(seconds: float | None) -> str:
    """Format a time in milliseconds, with at least three significant digits."""
    if seconds is None:
        return ""
    if seconds < 0.1:
        return f"{seconds * 1e3:.3g}"
    return f"{seconds * 1e3:.0f}"


def _error(row: Row, who: str) -> str:
    """Format a contender's error, to follow its time. It is empty if the row has none."""
    if who not in row.get("errors", {}):
        return ""
    return f" ({row['errors'][who]:.1%} off)"


def _best_rival(values: dict[str, Any]) -> Any:
    """Return the lowest of the rivals' values."""
    return min(value for who, value in values.items() if who != "fastvqa")


def _has_rivals(row: Row) -> bool:
    """Return whether any rival was timed. A benchmark that was interrupted leaves only our own time."""
    return len(row.get("seconds", {})) > 1


def speedup(row: Row) -> float:
    """Return the best rival's time over ours."""
    return _best_rival(row["seconds"]) / row["seconds"]["fastvqa"]


def _on_device(row: Row) -> str:
    """Format each contender's time on the GPU, with its number of launches."""
    return ", ".join(f"{who} {_ms(busy)} ({count:.0f})" for who, (busy, count) in row.get("on_device", {}).items())


def _summary_cells(row: Row) -> list[str]:
    """Return one benchmark's cells for `summary_lines`. Those that were not measured are empty."""
    seconds = row.get("seconds", {})
    own_columns = ("fastvqa", "eager", "compiled")
    others = {who: time for who, time in seconds.items() if who not in own_columns}
    others |= row.get("floor_seconds", {})
    cells = [row["name"], f"{row['size']} {row['dtype']}".removesuffix(" float32")]
    cells += [_ms(seconds.get(who)) + _error(row, who) for who in own_columns]
    cells.append(", ".join(f"{who} {_ms(time)}{_error(row, who)}" for who, time in others.items()))
    if _has_rivals(row):
        cells += [f"{speedup(row):.2f}×", f"{row['share_of_limit']:.0%} {row['limit']}"]
    else:
        cells += ["", ""]
    peaks = row["peak_bytes"]
    if len(peaks) > 1 and peaks["fastvqa"] is not None:
        cells.append(f"{peaks['fastvqa'] / 1e6:.0f} / {_best_rival(peaks) / 1e6:.0f}")
    else:
        cells.append("")
    return cells


def summary_lines(rows: list[Row]) -> list[str]:
    """Return the table of every benchmark's times and peak memory."""
    header = ["Job", "Size", "fastvqa ms", "Eager ms", "Compiled ms", "Others ms", "Speed-up", "Of limit"]
    header.append("Peak MB, ours / best")
    if any("on_device" in row for row in rows):
        return table([*header, "Device ms (launches)"], [[*_summary_cells(row), _on_device(row)] for row in rows])
    return table(header, [_summary_cells(row) for row in rows])


def headline_rows(rows: list[Row]) -> dict[str, Row]:
    """Return the rows of those HEADLINES that were measured, by their descriptions."""
    found = {}
    for description, name, size in HEADLINES:
        row = next((row for row in rows if row["name"] == name and row["size"].startswith(size)), None)
        if row is not None and _has_rivals(row):
            found[description] = row
    return found


def headline_lines(rows: list[Row]) -> list[str]:
    """Return the table of the headlines."""
    cells = []
    for description, row in headline_rows(rows).items():
        times = [_ms(row["seconds"]["fastvqa"]), _ms(_best_rival(row["seconds"]))]
        limit = f"{row['share_of_limit']:.0%} {row['limit']}"
        cells.append([description, row["size"], *times, f"{speedup(row):.2f}×", limit])
    return table(["Job", "Size", "fastvqa ms", "Best rival ms", "Speed-up", "Of limit"], cells)


def small_call_lines(rows: list[Row]) -> list[str]:
    """Return a line for each operator and its passes: the times of the smallest call, and the ratio at every size."""
    cells = []
    for name, passes in dict.fromkeys((row["name"], row["passes"]) for row in rows):
        sweep = [row for row in rows if row["name"] == name and row["passes"] == passes]
        ratios = [row["fastvqa"] / row["eager"] for row in sweep]
        sizes = f"{sweep[0]['size']} to {sweep[-1]['size']}"
        smallest = f"{sweep[0]['fastvqa'] * 1e6:.1f} / {sweep[0]['eager'] * 1e6:.1f}"
        by_size = " ".join(f"{ratio:.2f}" for ratio in ratios)
        cells.append([name, passes, sizes, smallest, by_size, f"{max(ratios):.2f}"])
    return table(["Call", "Passes", "Sizes", "Smallest µs, ours / eager", "Ours over eager, by size", "Worst"], cells)


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Save a bar chart of each job's speed-up."""
    from matplotlib.figure import Figure

    timed = [row for row in reversed(rows) if _has_rivals(row)]
    figure = Figure(figsize=(9, 1 + 0.22 * len(timed)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row['name']}, {row['size']} {row['dtype']}".removesuffix(" float32") for row in timed]
    bars = axes.barh(labels, [speedup(row) - 1 for row in timed], left=1, color="#2b6cb0")
    axes.bar_label(bars, [f"{speedup(row):.1f}×" for row in timed], padding=2, fontsize=7)
    axes.set(xscale="log", xlabel="speed-up over the best baseline", title=title, ymargin=0.01, xmargin=0.1)
    axes.tick_params(axis="y", labelsize=7)
    figure.savefig(path, dpi=110)


def plot_headlines(rows: list[Row], title: str, path: Path) -> None:
    """Save the README's chart, of the headlines whose rival is PyTorch."""
    from matplotlib.figure import Figure

    speedups = {
        textwrap.fill(description.replace("`", ""), 24): speedup(row)
        for description, row in reversed(headline_rows(rows).items())
        if "eager" in row["seconds"]
    }
    figure = Figure(figsize=(5.6, 4.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), list(speedups.values()), color="#2b6cb0")
    axes.bar_label(bars, fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set(xlabel=title, xmargin=0.15, ymargin=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Speed-up over the faster of eager and compiled PyTorch", fontsize=11)
    figure.savefig(path, dpi=160)


def main() -> None:
    """Write the tables and the plots of one file of results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="bench/results/cpu.json or bench/results/gpu.json")
    path = parser.parse_args().results
    saved = json.loads(path.read_text())
    rows = saved["results"]
    device = path.stem
    title = "{device}, {threads} threads, torch {torch}".format(**saved["machine"])
    opening = [f"{title}.", ""]
    timings = DOCS / "reference/timings.md"
    replace_block(DOCS / "benchmarks/speed.md", f"{device} headlines", [*opening, *headline_lines(rows)])
    image = f"![Speed-up of each job](../images/{device}.png)"
    replace_block(timings, device, [*opening, *summary_lines(rows), "", image])
    if saved.get("small_calls"):
        replace_block(timings, f"{device} small calls", [*opening, *small_call_lines(saved["small_calls"])])
    plot(rows, title, DOCS / f"images/{device}.png")
    plot_headlines(rows, title.partition(", torch")[0], DOCS / f"images/{device}-headlines.png")


if __name__ == "__main__":
    main()
