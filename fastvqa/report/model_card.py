"""An exported model's README.md, in the format of the Hugging Face Hub."""

from pathlib import Path
from typing import Any

import jinja2

from fastvqa.engine.plugins import ROLES
from fastvqa.report import figures
from fastvqa.report.comparison import rows_of
from fastvqa.report.styles import markdown_table, markdown_text
from fastvqa.runs.config import PATH_PLACEHOLDER, RunConfig
from fastvqa.settings import is_import_path
from fastvqa.utils.files import write_text

_METRICS = {"accuracy": "Accuracy", "ece": "Expected calibration error"}


def write_card(path: Path, name: str, metrics: figures.Metrics, record: RunConfig, facts: dict[str, Any]) -> None:
    """`facts` are the template's other values."""
    from huggingface_hub import EvalResult, ModelCardData  # which is slow to import

    task, data = "visual-question-answering", metrics["data"]
    results = [
        EvalResult(task, data, data, metric, round(scores[metric], 4), metric_name=title, dataset_split=split)
        for split, scores in metrics["splits"].items()
        for metric, title in _METRICS.items()
        if not scores["fitted"]
    ]
    tower = record.encoder["name"] if record.encoder and facts["has_tower"] else PATH_PLACEHOLDER
    header = ModelCardData(
        base_model=None if tower == PATH_PLACEHOLDER else tower,
        eval_results=results or None,
        library_name="fastvqa",
        model_name=name,
        pipeline_tag=task,
    )
    bound, classes = metrics.get("risk"), {role: getattr(record.settings, role) for role in ROLES}
    values = {
        "header": header.to_yaml(),
        "base_model": header.base_model,
        "description": figures.describe(metrics | {"data": record.data.name}),
        "own_classes": {role: named for role, named in classes.items() if is_import_path(named)},
        "verdict": [*figures.verdict(metrics | {"risk": bound}), *metrics.get("calibration_notes", ())],
        "figures": markdown_table(figures.summary(rows_of(metrics["splits"]))),
        "promises": bound and markdown_table(figures.promises(bound, metrics["splits"])),
        "promise_note": bound and figures.promise_note(bound),
    }
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = markdown_text
    template = environment.from_string(Path(__file__).with_suffix(".md").read_text(encoding="utf-8"))
    write_text(path, template.render(name=name, record=record, encoder=record.encoder, **facts, **values))
