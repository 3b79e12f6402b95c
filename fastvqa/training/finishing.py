"""The last stage of a run: scoring its saved model, and writing the report and metrics.json."""

from typing import Any

import torch

from fastvqa.data.folder import VQADataset
from fastvqa.inference import evaluation
from fastvqa.inference.trained import TrainedModel
from fastvqa.report.page import write_report
from fastvqa.run_folder import Record, RunFolder
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.files import write_json


def finish(folder: RunFolder, record: Record, data: VQADataset, device: torch.device) -> dict[str, Any]:
    """The metrics come from the saved model, so they are the ones that `fastvqa.evaluate` gives."""
    trained = TrainedModel.load(folder, device, *record.settings.import_paths)
    splits = evaluation.scored_splits(record, data)
    outcomes = evaluation.answer_splits(trained, splits, evaluation.store_for(trained, data))
    metrics = evaluation.run_metrics(trained, data, outcomes)

    def write() -> None:
        write_report(folder.report, trained, data, outcomes, metrics)
        write_json(folder.metrics, metrics)

    run_on_rank0(write)
    return metrics
