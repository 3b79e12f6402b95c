"""`python -m bench.quality`: trains each method over three seeds, and writes the tables of docs/results.md."""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastvqa.data.opening import open_data
from fastvqa.inference import evaluation
from fastvqa.inference.trained import TrainedModel
from fastvqa.run_folder import RunFolder
from fastvqa.training import pipeline
from fastvqa.training.recalibration import refit

from . import measure
from .tables import DOCS, replace_block, table

RESULTS = Path(__file__).parent / "results" / "quality.json"
SEEDS = (1, 2, 3)  # the synthetic task was designed with seed 0


class Row(NamedTuple):
    """One way of finishing a training run. These settings act only after the last epoch, so rows share that run."""

    label: str
    calibration: str = "none"
    factorise: bool = False
    prior: str = "train"


GLEN = {"method": "glen", "factorise": False}
TRAININGS: dict[str, tuple[dict[str, Any], list[Row]]] = {
    "baseline": (
        {"method": "baseline"},
        [
            Row("baseline"),
            Row("baseline, temperature", "temperature"),
            Row("baseline, vector", "vector"),
            Row("baseline, Selector", "selector"),
        ],
    ),
    "focal": ({"method": "focal"}, [Row("focal")]),
    "adavqa": ({"method": "adavqa"}, [Row("AdaVQA")]),
    "rmlvqa": ({"method": "rmlvqa"}, [Row("RMLVQA", "temperature")]),
    "grouped": ({"method": "rmlvqa", "batches": "grouped"}, [Row("RMLVQA, grouped batches", "temperature")]),
    "plain": (GLEN | {"weighting": "none"}, [Row("plain ensemble"), Row("plain ensemble, factorised", factorise=True)]),
    "kl": (GLEN | {"weighting": "kl"}, [Row("GLEN, KL form", factorise=True)]),
    "glen": (
        GLEN,
        [
            Row("GLEN, not factorised"),
            Row("GLEN", factorise=True),
            Row("GLEN, temperature", "temperature", True),
            Row("GLEN, temperature, uniform prior", "temperature", True, "uniform"),
            Row("GLEN, temperature, estimated prior (transductive)", "temperature", True, "estimate"),
        ],
    ),
    "wide": (GLEN | {"radii": [0.001, 0.03, 3.0]}, [Row("GLEN, radii 0.001, 0.03, 3", factorise=True)]),
    "both": (GLEN | {"member": "rmlvqa"}, [Row("GLEN of RMLVQA members", factorise=True)]),
}


class Study(NamedTuple):
    trainings: Sequence[str]
    splits: Sequence[str]  # accuracy is shown for each, and calibration for the first
    settings: dict[str, Any] | None = None
    seeds: Sequence[int] = SEEDS


STUDIES = {
    "synthetic": Study(list(TRAININGS), ["test_id", "test_ood", "test_balanced"]),
    "vqa-rad-cp": Study(["baseline", "rmlvqa", "grouped", "glen"], ["test"]),
    "vqa-rad": Study(["baseline", "focal", "plain", "glen", "wide"], ["test"]),
    "vqa-v2-sample": Study(
        ["baseline", "glen"], ["test"], {"epochs": 10, "batch_size": 256, "min_answer_count": 9}, [1]
    ),
}


def measure_training(study: str, training: str, seed: int, path: Path | None) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    given, rows = TRAININGS[training]
    given = given | (STUDIES[study].settings or {}) | {"seed": seed, "calibration": "none"}
    device, data = torch.device(measure.DEVICE), open_data(path)
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as quiet, redirect_stderr(quiet):
        pipeline.run(given, path, RunFolder(Path(folder)), device)
        base = TrainedModel.load(RunFolder(Path(folder)), device)
    val = data.train_and_val(base.record.settings.holdout)[1]
    splits, found = evaluation.scored_splits(base.record, data, STUDIES[study].splits), []
    for row in rows:
        trained = refit(copy.deepcopy(base), data, val, row.calibration, 0 if row.factorise else None)
        outcomes = evaluation.answer_splits(trained, splits, data.store, row.prior)
        scored = evaluation.run_metrics(trained, data, outcomes)["splits"]
        figures = {name: round(scored[name]["accuracy"], 5) for name in splits}
        figures |= {name: round(scored[STUDIES[study].splits[0]][name], 5) for name in ("ece", "oc", "auc")}
        found.append({"study": study, "row": row.label, "seed": seed, "rank": trained.fitted.rank} | figures)
    return found


def _spread(runs: list[dict[str, Any]], name: str, scale: int, digits: int) -> str:
    values = [scale * run[name] for run in runs]
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"


def write_tables(results: list[dict[str, Any]]) -> None:
    for name, study in STUDIES.items():
        lines = []
        for row in (row for training in study.trainings for row in TRAININGS[training][1]):
            if runs := [run for run in results if (run["study"], run["row"]) == (name, row.label)]:
                cells = [_spread(runs, split, 100, 1) for split in study.splits]
                cells += [_spread(runs, "ece", 1, 3), _spread(runs, "oc", 1, 2), _spread(runs, "auc", 100, 1)]
                ranks = ", ".join(str(run["rank"]) for run in runs if run["rank"])
                lines.append([row.label, *cells, ranks])
        replace_block(DOCS / "results.md", name, table(["", *study.splits, "ECE", "OC", "AUC", "Ranks"], lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=list(STUDIES))
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds prepared data under each study's name")
    parser.add_argument(
        "--only", nargs="+", choices=list(TRAININGS), default=list(TRAININGS), help="keep the others' rows"
    )
    options = parser.parse_args()
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
    results = {(run["study"], run["row"], run["seed"]): run for run in saved}
    with ProcessPoolExecutor(min(4, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(measure_training, name, training, seed, None if name == "synthetic" else options.data / name)
            for name in options.studies
            for training in reversed(STUDIES[name].trainings)
            if training in options.only
            for seed in STUDIES[name].seeds
        ]
        for job in as_completed(jobs):
            print(*job.result(), sep="\n", flush=True)
            results |= {(run["study"], run["row"], run["seed"]): run for run in job.result()}
            RESULTS.write_text("[\n" + ",\n".join(json.dumps(results[key]) for key in sorted(results)) + "\n]\n")
    write_tables(list(results.values()))


if __name__ == "__main__":
    main()
