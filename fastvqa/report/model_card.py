"""An exported model's README.md, in the format of the Hugging Face Hub. Its template is model_card.md."""

from dataclasses import dataclass
from pathlib import Path

import jinja2

from fastvqa.report import figures, findings, meanings
from fastvqa.report.comparison import rows_of, scored_entries
from fastvqa.report.styles import markdown_sentence, markdown_table, markdown_text
from fastvqa.settings import Settings, is_import_path
from fastvqa.utils.files import write_text

_TASK = "visual-question-answering"
_HEADER_METRICS = {"accuracy": "Accuracy", "ece": "Expected calibration error"}
_CLASS_SETTINGS = ("backbone", "method", "member")  # which `Predictor` needs again if they name a user's own class


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What the card says of a model, apart from its metrics."""

    name: str
    settings: Settings
    training_data: str  # the name of the data on which it was trained
    is_synthetic: bool  # whether that data is synthetic
    recalibration_data: str | None  # the name of the data on which it was calibrated, if not the training data
    encoder_name: str | None  # names what made its image features; None for a model that reads only the question
    encoder_precision: str | None
    includes_encoder: bool  # whether the export holds the encoder's weights
    base_model: str | None  # the name on the Hub of the encoder that it holds, if that has one
    text_encoder: str | None  # the name of the sentence model that it holds, if it has one
    region_width: int
    reads_pixels: bool  # whether its backbone takes the images themselves
    answer_count: int
    word_count: int
    has_ood_check: bool  # whether it recognises out-of-distribution images and questions
    has_retrieval_head: bool
    has_onnx: bool


def write_card(path: Path, model: ModelFacts, metrics: figures.Metrics) -> None:
    """Write the card of a model whose metrics.json holds `metrics`."""
    classes = {name: getattr(model.settings, name) for name in _CLASS_SETTINGS}
    # The thresholds that guarantee each error rate. The earliest runs lack the key, and others may hold None.
    guarantees = metrics.get("risk")
    rows = rows_of(scored_entries(metrics))
    guarantee_table = ""
    guarantee_note = ""
    if guarantees:
        guarantee_table = markdown_table(figures.guarantee_table(guarantees, metrics["splits"]))
        guarantee_note = figures.guarantee_note(guarantees)

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = markdown_text
    environment.filters["sentence"] = markdown_sentence
    template = environment.from_string(Path(__file__).with_suffix(".md").read_text(encoding="utf-8"))
    card = template.render(
        model=model,
        header=_yaml_header(model, metrics),
        description=figures.describe(metrics | {"data": model.training_data}),
        own_classes={name: value for name, value in classes.items() if is_import_path(value)},
        verdict=[*findings.verdict(metrics), *metrics.get("calibration_notes", ())],
        summary_table=markdown_table(figures.summary_table(rows)),
        footnote=meanings.footnote(rows),
        guarantee_table=guarantee_table,
        guarantee_note=guarantee_note,
    )
    write_text(path, card)


def _yaml_header(model: ModelFacts, metrics: figures.Metrics) -> str:
    """Return the metadata that the Hub reads. It leaves out the split on which confidence was fitted."""
    from huggingface_hub import EvalResult, ModelCardData  # slow to import

    results = []
    for split, scores in metrics["splits"].items():
        if scores["fitted"]:
            continue
        for metric, title in _HEADER_METRICS.items():
            result = EvalResult(
                task_type=_TASK,
                dataset_type=metrics["data"],
                dataset_name=metrics["data"],
                dataset_split=split,
                metric_type=metric,
                metric_name=title,
                metric_value=round(scores[metric], 4),
            )
            results.append(result)
    header = ModelCardData(
        base_model=model.base_model,
        eval_results=results or None,
        library_name="fastvqa",
        model_name=model.name,
        pipeline_tag=_TASK,
    )
    return header.to_yaml()
