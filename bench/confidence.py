"""`python -m bench.confidence`: measures confidence and risk on real data, for docs/confidence.md."""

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
from fastvqa.data.question import Question
from fastvqa.data.store import BOXES, FEATURES, INDEX
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability import metrics
from fastvqa.reliability.calibration import ValContext
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.rank import Measurement, factorise
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.inference import encode_val
from fastvqa.runs.trained import TrainedModel

from .tables import DOCS, over_seeds, replace_block, rounded, table

RESULTS = Path(__file__).parent / "results" / "confidence.json"
PAGE = DOCS / "confidence.md"
METHODS, SEEDS = {"baseline": "baseline", "rmlvqa": "RMLVQA", "glen": "GLEN"}, (1, 2, 3)
TEST_SPLITS = {"synthetic": "test_id", "vqa-rad": "test", "vqa-med": "test"}
SIZES, RANKS = (5000, 20_000), (16, 48, 96, 152, 192, 300)
RISKS = (0.05, 0.1, 0.3, 0.5, 0.7)
LABELLED = 200  # shifted questions to calibrate on

Result = dict[str, Any]


def finished_run(folder: Path, data: Path | None, **settings: Any) -> RunFolder:
    """Trains with these settings, unless `folder` already holds the run."""
    if not RunFolder(folder).metrics.exists():
        api.train(data, folder, resume=True, device="cpu", **settings)
    return RunFolder(folder)


def score(trained: TrainedModel, questions: Sequence[Question], data: VQADataset) -> Result:
    summary = metrics.summarise(trained.predict(questions, data.store).outcomes(questions))
    kept = {name: summary[name] for name in ("accuracy", "mean_confidence", "ece", "auc")}
    return kept | {"uncalibrated_ece": summary["uncalibrated"]["ece"]}


def load(run: RunFolder, dense: bool = False) -> TrainedModel:
    return TrainedModel.load(run, torch.device("cpu"), dense=dense)


def refit(trained: TrainedModel, data: VQADataset, calibration: str, seen: TrainingFingerprints | None) -> TrainedModel:
    trained.model.settings.calibration = calibration
    Evaluator(trained, data).fit("val", seen)
    return trained


def defaults(study: str, methods: Sequence[str], data_folder: Path, runs: Path) -> Iterator[Result]:
    """Each method's default confidence beside temperature scaling."""
    path = None if study == "synthetic" else data_folder / study
    data = open_data(path)
    test = data.split(TEST_SPLITS[study])
    for method in methods:
        for seed in SEEDS:
            run = finished_run(runs / study / method / f"seed-{seed}", path, method=method, seed=seed)
            trained, seen = load(run), training_fingerprints(run, data)
            result = {"method": method, "seed": seed} | score(trained, test, data)
            yield result | {"temperature": score(refit(trained, data, "temperature", seen), test, data)}


@torch.no_grad()
def _trials(run: RunFolder) -> dict[str, Any]:
    """GLEN's members at each rank on all of val, without calibration or memory."""
    trained = load(run, dense=True)
    model, opened = trained.model, Evaluator(trained)
    model.memory, (classes, width) = None, model.heads()[0].weight.shape
    with encode_val(model, trained.vocabulary, opened.split("val"), opened.store) as val:

        def measure() -> Measurement:
            log_p, columns = val.best_answers()
            outcomes = val.outcomes(columns)
            return Measurement(outcomes.score, outcomes.correct, log_p.double().exp().numpy())

        trials = factorise(model.heads(), model.install, measure)[1]
    chosen = load(run).fitted.rank
    shown = [trial for trial in trials if trial.rank in (*RANKS, chosen, trials[-1].rank)]
    return {"chosen": chosen, "share_of_a_rank": (classes + width) / (classes * width), "trials": shown}


def ranks(data_folder: Path, runs: Path) -> Iterator[Result]:
    for study in ("vqa-med", "vqa-rad"):
        for seed in SEEDS:
            run = finished_run(runs / study / "glen" / f"seed-{seed}", data_folder / study, method="glen", seed=seed)
            yield {"study": study, "seed": seed} | _trials(run)


def sizes(_: Path, runs: Path) -> Iterator[Result]:
    """The baseline and GLEN before calibration, on synthetic tasks of more training questions."""
    for size, method, seed in product(SIZES, ("baseline", "glen"), SEEDS):
        with mock.patch.dict(
            synthetic.SPLITS, train=synthetic.SPLITS["train"]._replace(scenes=size // synthetic.ASKED)
        ):
            run = finished_run(runs / f"synthetic-{size}" / method / f"seed-{seed}", None, method=method, seed=seed)
        test = json.loads(run.metrics.read_text())["splits"]["test_id"]["uncalibrated"]
        yield {"size": size, "method": method, "seed": seed} | {
            k: test[k] for k in ("ece", "accuracy", "mean_confidence")
        }


def resplit(source: Path, seed: int, folder: Path) -> None:
    """All of the data's questions, cut by image into 60% train, 20% val and 20% test."""
    data = open_data(source)
    questions = data.grouping.apply([q for name in data.answered for q in data.split(name)])
    test, rest = split_by_group(questions, 0.2, f"test {seed}")
    val, train = split_by_group(rest, 0.25, f"val {seed}")
    folder.mkdir(parents=True, exist_ok=True)
    for name in (FEATURES, BOXES, INDEX):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to((source / name).resolve())
    write_folder(folder, {"train": train, "val": val, "test": test}, data.openings, data.encoder, data.grouping.near)


def promises(data_folder: Path, runs: Path) -> Iterator[Result]:
    """Each seed draws its own split of VQA-RAD's images. `naive` is the threshold that a val's own errors suggest."""
    for seed in range(1, 11):
        path = runs / "vqa-rad-by-image" / f"data-{seed}"
        if not (path / MANIFEST).exists():
            resplit(data_folder / "vqa-rad", seed, path)
        trained, data = load(finished_run(path.with_name(f"run-{seed}"), path, seed=seed, epochs=10)), open_data(path)
        val, test = (
            trained.predict(data.split(name), data.store).outcomes(data.split(name)) for name in ("val", "test")
        )
        frontier = metrics.risk_frontier(val.confidence, val.score)
        naive = {str(risk): metrics.at_risk(frontier, risk)[0] for risk in RISKS}
        tested = {str(risk): trained.guarantee(risk).threshold for risk in RISKS}
        yield {"seed": seed, "lowest": trained.fitted.risk.lowest_risk, "accuracy": test.score.mean()} | {
            name: metrics.summarise(test, risk_thresholds=thresholds)["at_risk"]
            for name, thresholds in (("tested", tested), ("naive", naive))
        }


def shift(methods: Sequence[str], data_folder: Path, runs: Path) -> Iterator[Result]:
    """Calibrates on a random sample of the shifted questions, and scores the others."""
    path = data_folder / "vqa-rad-cp"
    data = open_data(path)
    for method in methods:
        for seed in SEEDS:
            trained = load(finished_run(runs / "vqa-rad-cp" / method / f"seed-{seed}", path, method=method, seed=seed))
            test = [data.split("test")[row] for row in np.random.default_rng(seed).permutation(data.sizes["test"])]
            labelled, rest = test[:LABELLED], test[LABELLED:]
            before = score(trained, rest, data)
            trained.fit(labelled, data.store, ValContext(may_be_shifted=True))
            yield {"method": method, "seed": seed, "before": before} | score(trained, rest, data)


def _by_method(results: list[Result]) -> Iterator[tuple[str, list[Result]]]:
    for method, label in METHODS.items():
        if runs := [run for run in results if run["method"] == method]:
            yield label, runs


def _default_tables(results: dict[str, list[Result]]) -> None:
    rows = []
    for study in (study for study in TEST_SPLITS if study in results):
        for label, runs in _by_method(results[study]):
            shares = [over_seeds([run[name] for run in runs], 100, 1) for name in ("accuracy", "mean_confidence")]
            errors = [
                over_seeds([run["uncalibrated_ece"] for run in runs]),
                over_seeds([run["temperature"]["ece"] for run in runs]),
            ]
            rows.append([study, label, *shares, *errors, over_seeds([run["ece"] for run in runs])])
    header = ["Data", "Method", "Accuracy", "Mean confidence", "ECE, uncalibrated", "ECE, temperature", "ECE, default"]
    replace_block(PAGE, "defaults", table(header, rows))


def _rank_table(results: list[Result]) -> None:
    rows = []
    for study in dict.fromkeys(run["study"] for run in results):
        runs = [run for run in results if run["study"] == study]
        by_rank = [{rank: figures for rank, *figures in run["trials"]} for run in runs]
        for rank in (rank for rank in by_rank[0] if all(rank in run for run in by_rank)):
            accuracies, errors = zip(*(run[rank] for run in by_rank), strict=True)
            is_full, chosen = rank == max(by_rank[0]), sum(run["chosen"] == rank for run in runs)
            name = "dense" if is_full else f"{rank}" + f", the default in {chosen} of {len(runs)} runs" * bool(chosen)
            size = 1 if is_full else rank * runs[0]["share_of_a_rank"]
            rows.append([study, name, f"{size:.0%}", over_seeds(accuracies, 100, 1), over_seeds(errors)])
    replace_block(PAGE, "ranks", table(["Data", "Rank", "Last layers' size", "Accuracy", "ECE"], rows))


def _size_table(results: list[Result]) -> None:
    rows = []
    for size in SIZES:
        for label, runs in _by_method([run for run in results if run["size"] == size]):
            shares = [over_seeds([run[name] for run in runs], 100, 1) for name in ("accuracy", "mean_confidence")]
            rows.append([f"{size:,}", label, *shares, over_seeds([run["ece"] for run in runs])])
    replace_block(PAGE, "sizes", table(["Training questions", "Method", "Accuracy", "Mean confidence", "ECE"], rows))


def _promise_table(results: list[Result]) -> None:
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
    rows = []
    for label, runs in _by_method(results):
        stages = [run["before"] for run in runs], runs
        errors = [", ".join(f"{run['ece']:.3f}" for run in stage) for stage in stages]
        accuracies = [", ".join(f"{100 * run['accuracy']:.1f}" for run in stage) for stage in stages]
        rows.append([label, *errors, *accuracies])
    header = ["Method", "ECE of each seed, before", "After", "Accuracy before", "After"]
    replace_block(PAGE, "shift", table(header, rows))


def main() -> None:
    whole = {"promises": promises, "ranks": ranks, "sizes": sizes}  # the studies that --only leaves alone
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", choices=[*TEST_SPLITS, *whole, "shift"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds prepared data under each set's name")
    parser.add_argument("--runs", type=Path, help="keeps the runs as SET/METHOD/seed-N, and reuses those it finds")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS), help="keep the others' rows")
    options = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with tempfile.TemporaryDirectory() as temporary:
        folders = options.data, options.runs or Path(temporary)
        for study in options.studies:
            if study in whole:
                results[study] = list(whole[study](*folders))
            else:
                measured = (
                    shift(options.only, *folders) if study == "shift" else defaults(study, options.only, *folders)
                )
                results[study] = [
                    *(run for run in results.get(study, []) if run["method"] not in options.only),
                    *measured,
                ]
            RESULTS.write_text(json.dumps(rounded(results)).replace("}, {", "},\n{") + "\n")
    _default_tables(results)
    writers = {"promises": _promise_table, "shift": _shift_table, "ranks": _rank_table, "sizes": _size_table}
    for study, write in writers.items():
        if study in results:
            write(results[study])


if __name__ == "__main__":
    main()
