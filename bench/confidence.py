"""`python -m bench.confidence`: measures confidence and risk on real data, for the manual."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from fastvqa import api
from fastvqa.data import synthetic
from fastvqa.data.dataset import VQADataset
from fastvqa.data.folder import MANIFEST, write_folder
from fastvqa.data.groups import split_by_group
from fastvqa.data.questions import Questions
from fastvqa.data.store_writer import StoreWriter
from fastvqa.ingest.prepared import open_data
from fastvqa.methods.glen import Factorisation
from fastvqa.reliability import metrics
from fastvqa.reliability.calibration import ValContext
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.rank import measure_model
from fastvqa.runs.encoded_val import encode_val
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel

from .tables import DOCS, over_seeds, replace_block, rounded, table

RESULTS = Path(__file__).parent / "results" / "confidence.json"
PAGE = DOCS / "benchmarks/confidence.md"
METHODS = {"baseline": "baseline", "rmlvqa": "RMLVQA", "glen": "GLEN"}
SEEDS = (1, 2, 3)
TEST_SPLITS = {"synthetic": "test_id", "vqa-rad": "test", "vqa-med": "test"}
SIZES = (5000, 20_000)
RANKS = (16, 48, 96, 152, 192, 300)
RISKS = (0.05, 0.1, 0.3, 0.5, 0.7)
LABELLED = 200  # shifted questions to calibrate on

Result = dict[str, Any]


def finished_run(folder: Path, data: Path | None, **settings: Any) -> RunFolder:
    """Train with these settings, unless `folder` already holds the run, and return the run."""
    if not RunFolder(folder).metrics.exists():
        api.train(data, folder, resume=True, device="cpu", **settings)
    return RunFolder(folder)


def score(trained: TrainedModel, questions: Questions, data: VQADataset) -> Result:
    """Return the model's accuracy and the measures of its confidence on these questions."""
    summary = metrics.summarise(trained.predict(questions, data.store).outcomes(questions))
    kept = {name: summary[name] for name in ("accuracy", "mean_confidence", "ece", "auc")}
    return kept | {"uncalibrated_ece": summary["uncalibrated"]["ece"]}


def load(run: RunFolder, dense: bool = False) -> TrainedModel:
    """Load a run on the CPU. With `dense`, its last layers are not factorised."""
    return TrainedModel.load(run, torch.device("cpu"), dense=dense)


def refit(
    trained: TrainedModel, data: VQADataset, calibration: str, fingerprints: TrainingFingerprints | None
) -> TrainedModel:
    """Calibrate the model again on val, in place and by another method, and return it."""
    trained.model.settings.calibration = calibration
    Evaluator(trained, data).fit("val", fingerprints)
    return trained


def defaults(study: str, methods: Sequence[str], data_folder: Path, runs: Path) -> Iterator[Result]:
    """Yield, for each method and seed, the test metrics of the default calibration and of temperature scaling."""
    path = None if study == "synthetic" else data_folder / study
    data = open_data(path)
    test = data.split(TEST_SPLITS[study])
    for method in methods:
        for seed in SEEDS:
            run = finished_run(runs / study / method / f"seed-{seed}", path, method=method, seed=seed)
            trained = load(run)
            fingerprints = training_fingerprints(run, data)
            result = {"method": method, "seed": seed} | score(trained, test, data)
            yield result | {"temperature": score(refit(trained, data, "temperature", fingerprints), test, data)}


@torch.no_grad()
def _trials(run: RunFolder) -> dict[str, Any]:
    """Measure GLEN's members truncated to each rank on all of val, without calibration or the retrieval head."""
    trained = load(run, dense=True)
    model = trained.model
    evaluator = Evaluator(trained)
    model.memory = None
    (classes, width) = model.heads()[0].weight.shape
    factorisation = Factorisation(model.heads())
    trials = []
    with encode_val(model, trained.vocabulary, evaluator.split("val"), evaluator.store) as val:
        for rank in (*RANKS, factorisation.full_rank):
            model.install(factorisation.heads(rank))
            measured = measure_model(val)
            trials.append((rank, measured.scores.mean(), metrics.ece(measured.confidence, measured.correct)))
    return {"share_of_a_rank": (classes + width) / (classes * width), "trials": trials}


def ranks(data_folder: Path, runs: Path) -> Iterator[Result]:
    """Yield, for each real data set and seed, GLEN's accuracy and ECE at each rank of its last layers."""
    for study in ("vqa-med", "vqa-rad"):
        for seed in SEEDS:
            run = finished_run(runs / study / "glen" / f"seed-{seed}", data_folder / study, method="glen", seed=seed)
            yield {"study": study, "seed": seed} | _trials(run)


def sizes(_: Path, runs: Path) -> Iterator[Result]:
    """Yield the metrics of the baseline and GLEN before calibration, on larger synthetic training splits."""
    for size, method, seed in product(SIZES, ("baseline", "glen"), SEEDS):
        larger_train = synthetic.SPLITS["train"]._replace(scenes=size // synthetic.ASKED)
        with mock.patch.dict(synthetic.SPLITS, train=larger_train):
            run = finished_run(runs / f"synthetic-{size}" / method / f"seed-{seed}", None, method=method, seed=seed)
        test = json.loads(run.metrics.read_text())["splits"]["test_id"]["uncalibrated"]
        kept = {name: test[name] for name in ("ece", "accuracy", "mean_confidence")}
        yield {"size": size, "method": method, "seed": seed} | kept


def resplit(source: Path, seed: int, folder: Path) -> None:
    """Write all of the data's questions to `folder`, split by image into 60% train, 20% val and 20% test."""
    data = open_data(source)
    questions = data.grouping.apply(Questions.concatenate([data.split(name) for name in data.answered]))
    test, rest = split_by_group(questions, 0.2, f"test {seed}")
    val, train = split_by_group(rest, 0.25, f"val {seed}")
    write_splits(data, {"train": train, "val": val, "test": test}, folder)


def write_splits(data: VQADataset, splits: dict[str, Questions], folder: Path) -> None:
    """Write prepared data to `folder`, with the images of `data` and these splits of its questions."""
    folder.mkdir(parents=True, exist_ok=True)
    assert data.store
    with StoreWriter(folder) as writer:
        for entry, arrays in zip(data.store.entries, data.store.read(range(len(data.store.entries))), strict=True):
            if entry.key not in writer.entries:
                writer.append(entry, *arrays)
    write_folder(folder, splits, data.openings, data.encoder, data.grouping.near)


def guarantees(data_folder: Path, runs: Path) -> Iterator[Result]:
    """Yield the coverage and the error rate on test at each risk, for ten random splits of VQA-RAD's images.

    `tested` uses the risk guarantee's thresholds. `naive` uses those that val's own errors suggest, without a test.
    """
    for seed in range(1, 11):
        path = runs / "vqa-rad-by-image" / f"data-{seed}"
        if not (path / MANIFEST).exists():
            resplit(data_folder / "vqa-rad", seed, path)
        trained = load(finished_run(path.with_name(f"run-{seed}"), path, seed=seed, epochs=10))
        data = open_data(path)
        val = trained.predict(data.split("val"), data.store).outcomes(data.split("val"))
        test = trained.predict(data.split("test"), data.store).outcomes(data.split("test"))
        frontier = metrics.risk_frontier(val.confidence, val.score)
        naive = {str(risk): metrics.at_risk(frontier, risk)[0] for risk in RISKS}
        tested = {str(risk): trained.guarantee(risk).threshold for risk in RISKS}
        yield {
            "seed": seed,
            "lowest": trained.fitted.risk.lowest_risk,
            "accuracy": test.score.mean(),
            "tested": metrics.summarise(test, risk_thresholds=tested)["at_risk"],
            "naive": metrics.summarise(test, risk_thresholds=naive)["at_risk"],
        }


def shift(methods: Sequence[str], data_folder: Path, runs: Path) -> Iterator[Result]:
    """Calibrate on a random sample of the shifted questions, and yield the metrics on the others before and after."""
    path = data_folder / "vqa-rad-cp"
    data = open_data(path)
    for method in methods:
        for seed in SEEDS:
            trained = load(finished_run(runs / "vqa-rad-cp" / method / f"seed-{seed}", path, method=method, seed=seed))
            test = data.split("test")[np.random.default_rng(seed).permutation(data.sizes["test"])]
            labelled = test[:LABELLED]
            rest = test[LABELLED:]
            before = score(trained, rest, data)
            trained.fit(labelled, data.store, ValContext(may_be_shifted=True))
            yield {"method": method, "seed": seed, "before": before} | score(trained, rest, data)


def _by_method(results: list[Result]) -> Iterator[tuple[str, list[Result]]]:
    """Yield the label and the results of each method that has any."""
    for method, label in METHODS.items():
        if runs := [run for run in results if run["method"] == method]:
            yield label, runs


def _default_tables(results: dict[str, list[Result]]) -> None:
    """Write the table that compares the default calibration with temperature scaling and with none."""
    rows = []
    for study in TEST_SPLITS:
        for label, runs in _by_method(results.get(study, [])):
            percentages = [over_seeds([run[name] for run in runs], 100, 1) for name in ("accuracy", "mean_confidence")]
            errors = [
                over_seeds([run["uncalibrated_ece"] for run in runs]),
                over_seeds([run["temperature"]["ece"] for run in runs]),
            ]
            rows.append([study, label, *percentages, *errors, over_seeds([run["ece"] for run in runs])])
    header = ["Data", "Method", "Accuracy", "Mean confidence", "ECE, uncalibrated", "ECE, temperature", "ECE, default"]
    replace_block(PAGE, "defaults", table(header, rows))


def _rank_table(results: list[Result]) -> None:
    """Write the table of size, accuracy and ECE at each rank that every seed tried."""
    rows = []
    for study in dict.fromkeys(run["study"] for run in results):
        runs = [run for run in results if run["study"] == study]
        by_rank = [{rank: figures for rank, *figures in run["trials"]} for run in runs]
        for rank in by_rank[0]:
            if not all(rank in run for run in by_rank):
                continue
            accuracies, errors = zip(*(run[rank] for run in by_rank), strict=True)
            if rank == max(by_rank[0]):
                name = "dense"
                size = 1
            else:
                name = str(rank)
                size = rank * runs[0]["share_of_a_rank"]
            rows.append([study, name, f"{size:.0%}", over_seeds(accuracies, 100, 1), over_seeds(errors)])
    replace_block(PAGE, "ranks", table(["Data", "Rank", "Last layers' size", "Accuracy", "ECE"], rows))


def _size_table(results: list[Result]) -> None:
    """Write the table of uncalibrated confidence by the number of training questions."""
    rows = []
    for size in SIZES:
        for label, runs in _by_method([run for run in results if run["size"] == size]):
            percentages = [over_seeds([run[name] for run in runs], 100, 1) for name in ("accuracy", "mean_confidence")]
            rows.append([f"{size:,}", label, *percentages, over_seeds([run["ece"] for run in runs])])
    replace_block(PAGE, "sizes", table(["Training questions", "Method", "Accuracy", "Mean confidence", "ECE"], rows))


def _guarantee_table(results: list[Result]) -> None:
    """Write how often each kind of threshold abstains throughout, holds its risk, or exceeds it."""
    rows = []
    for risk in RISKS:
        row = [f"{risk:g}"]
        for kind in ("tested", "naive"):
            outcomes = [run[kind][str(risk)] for run in results]
            errors = [outcome["risk"] for outcome in outcomes if outcome["coverage"]]
            broken = sum(error > risk for error in errors)
            coverage = statistics.mean(outcome["coverage"] for outcome in outcomes)
            row += [f"{len(outcomes) - len(errors)} / {len(errors) - broken} / {broken}", f"{100 * coverage:.1f}"]
        rows.append(row)
    header = ["Risk", "`--risk`: abstains / holds / exceeds", "Coverage", "Untested threshold: the same", "Coverage"]
    replace_block(PAGE, "promises", table(header, rows))


def _shift_table(results: list[Result]) -> None:
    """Write each seed's ECE and accuracy, before and after calibrating on shifted questions."""
    rows = []
    for label, runs in _by_method(results):
        stages = [run["before"] for run in runs], runs
        errors = [", ".join(f"{run['ece']:.3f}" for run in stage) for stage in stages]
        accuracies = [", ".join(f"{100 * run['accuracy']:.1f}" for run in stage) for stage in stages]
        rows.append([label, *errors, *accuracies])
    header = ["Method", "ECE of each seed, before", "After", "Accuracy before", "After"]
    replace_block(PAGE, "shift", table(header, rows))


# The studies that choose their own methods, and so ignore --only.
FIXED_STUDIES = {"promises": guarantees, "ranks": ranks, "sizes": sizes}


def run_study(study: str, methods: Sequence[str], earlier: list[Result], data: Path, runs: Path) -> list[Result]:
    """Measure a study and return its results, which include the `earlier` ones of methods that were not measured."""
    if study in FIXED_STUDIES:
        return list(FIXED_STUDIES[study](data, runs))
    kept = [run for run in earlier if run["method"] not in methods]
    if study == "shift":
        return [*kept, *shift(methods, data, runs)]
    return [*kept, *defaults(study, methods, data, runs)]


def main() -> None:
    """Run the chosen studies, save their results, and write the tables of all saved results."""
    parser = argparse.ArgumentParser(description=__doc__)
    studies = [*TEST_SPLITS, *FIXED_STUDIES, "shift"]
    # Python 3.11 checks an empty list against the choices too.
    parser.add_argument("studies", nargs="*", choices=[*studies, []], metavar="STUDY", help=", ".join(studies))
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds prepared data under each set's name")
    parser.add_argument("--runs", type=Path, help="keeps the runs as SET/METHOD/seed-N, and reuses those it finds")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS), help="keep the others' rows")
    options = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with tempfile.TemporaryDirectory() as temporary:
        runs = options.runs or Path(temporary)
        for study in options.studies:
            results[study] = run_study(study, options.only, results.get(study, []), options.data, runs)
            RESULTS.write_text(json.dumps(rounded(results)).replace("}, {", "},\n{") + "\n")
    _default_tables(results)
    writers = {"promises": _guarantee_table, "shift": _shift_table, "ranks": _rank_table, "sizes": _size_table}
    for study, write in writers.items():
        if study in results:
            write(results[study])


if __name__ == "__main__":
    main()
