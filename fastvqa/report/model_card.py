"""An exported model's README.md, in the format of the Hugging Face Hub."""

from pathlib import Path
from typing import Any

import jinja2

from fastvqa.report import figures
from fastvqa.report.comparison import rows_of
from fastvqa.report.styles import markdown_table, markdown_text
from fastvqa.utils.files import write_text

_METRICS = {"accuracy": "Accuracy", "ece": "Expected calibration error"}


def write_card(path: Path, metrics: figures.Metrics, facts: dict[str, Any]) -> None:
    """`facts` are the template's other values."""
    from huggingface_hub import EvalResult, ModelCardData  # which is slow to import

    task, data = "visual-question-answering", metrics["data"]
    results = [
        EvalResult(task, data, data, metric, round(split[metric], 4), metric_name=title, dataset_split=name)
        for name, split in metrics["splits"].items()
        for metric, title in _METRICS.items()
        if not split["fitted"]
    ]
    header = ModelCardData(
        base_model=facts["base_model"],
        eval_results=results or None,
        library_name="fastvqa",
        model_name=facts["name"],
        pipeline_tag=task,
    )
    bound = metrics.get("risk")
    values = {
        "header": header.to_yaml(),
        "description": figures.describe(metrics),
        "verdict": [*figures.verdict(metrics | {"risk": bound}), *metrics.get("calibration_notes", ())],
        "figures": markdown_table(figures.summary(rows_of(metrics["splits"]))),
        "promises": bound and markdown_table(figures.promises(bound, metrics["splits"])),
        "promise_note": bound and figures.promise_note(bound),
    }
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = markdown_text
    template = environment.from_string(Path(__file__).with_suffix(".md").read_text(encoding="utf-8"))
    write_text(path, template.render(metrics=metrics, **facts, **values))
