"""`python -m bench.confidence`: measures confidence and risk on real data, for docs/confidence.md."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastvqa import api, metrics
from fastvqa.confidence.calibration import Origin
from fastvqa.data.folder import MANIFEST, VQADataset, write_folder
from fastvqa.data.identity import cut_by_cluster
from fastvqa.data.question import Question
from fastvqa.data.seen import Seen
from fastvqa.data.store import BOXES, FEATURES, INDEX
from fastvqa.inference.trained import TrainedModel
from fastvqa.pipeline.opened import OpenedRun
from fastvqa.run.opening import open_data
from fastvqa.run.run_folder import RunFolder

from .tables import DOCS, over_seeds, replace_block, rounded, table

RESULTS = Path(__file__).parent / "results" / "confidence.json"
PAGE = DOCS / "confidence.md"
METHODS, SEEDS = {"baseline": "baseline", "rmlvqa": "RMLVQA", "glen": "GLEN"}, (1, 2, 3)
TEST_SPLITS = {"synthetic": "test_id", "vqa-rad": "test", "vqa-med": "test"}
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


def refit(trained: TrainedModel, data: VQADataset, calibration: str, seen: Seen | None) -> TrainedModel:
    trained.model.settings.calibration = calibration
    OpenedRun(trained, data).fit("val", seen)
    return trained


def defaults(study: str, methods: Sequence[str], data_folder: Path, runs: Path) -> Iterator[Result]:
    """Each method's default confidence beside temperature scaling, and GLEN beside its unfactorised self."""
    path = None if study == "synthetic" else data_folder / study
    data = open_data(path)
    test = data.split(TEST_SPLITS[study])
    for method in methods:
        for seed in SEEDS:
            run = finished_run(runs / study / method / f"seed-{seed}", path, method=method, seed=seed)
            trained, seen = load(run), run.read_seen(data)
            result = {"method": method, "seed": seed, "rank": trained.fitted.rank} | score(trained, test, data)
            result["temperature"] = score(refit(trained, data, "temperature", seen), test, data)
            result["dense"] = (
                score(refit(load(run, dense=True), data, "none", seen), test, data) if trained.fitted.rank else None
            )
            yield result


def resplit(source: Path, seed: int, folder: Path) -> None:
    """All of the data's questions, cut by image into 60% train, 20% val and 20% test."""
    data = open_data(source)
    questions = data.clusters.applied([q for name in data.answered for q in data.split(name)])
    test, rest = cut_by_cluster(questions, 0.2, f"test {seed}")
    val, train = cut_by_cluster(rest, 0.25, f"val {seed}")
    folder.mkdir(parents=True, exist_ok=True)
    for name in (FEATURES, BOXES, INDEX):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to((source / name).resolve())
    write_folder(folder, {"train": train, "val": val, "test": test}, data.openings, data.encoder, data.clusters.near)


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
        tested = {str(risk): trained.promise(risk).threshold for risk in RISKS}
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
            trained.fit(labelled, data.store, Origin(may_be_shifted=True))
            yield {"method": method, "seed": seed, "before": before} | score(trained, rest, data)


def _by_method(results: list[Result]) -> Iterator[tuple[str, list[Result]]]:
    for method, label in METHODS.items():
        if runs := [run for run in results if run["method"] == method]:
            yield label, runs


def _default_tables(results: dict[str, list[Result]]) -> None:
    rows, ranks = [], []
    for study in (study for study in TEST_SPLITS if study in results):
        for label, runs in _by_method(results[study]):
            shares = [over_seeds([run[name] for run in runs], 100, 1) for name in ("accuracy", "mean_confidence")]
            errors = [
                over_seeds([run["uncalibrated_ece"] for run in runs]),
                over_seeds([run["temperature"]["ece"] for run in runs]),
            ]
            rows.append([study, label, *shares, *errors, over_seeds([run["ece"] for run in runs])])
            if runs[0]["dense"]:
                changes = ", ".join(f"{100 * (run['accuracy'] - run['dense']['accuracy']):+.2f}" for run in runs)
                ranks.append([study, ", ".join(str(run["rank"]) for run in runs), changes])
    header = ["Data", "Method", "Accuracy", "Mean confidence", "ECE, uncalibrated", "ECE, temperature", "ECE, default"]
    replace_block(PAGE, "defaults", table(header, rows))
    replace_block(
        PAGE, "ranks", table(["Data", "Rank of each seed", "Points of accuracy gained by factorising"], ranks)
    )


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", choices=[*TEST_SPLITS, "promises", "shift"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds prepared data under each set's name")
    parser.add_argument("--runs", type=Path, help="keeps the runs as SET/METHOD/seed-N, and reuses those it finds")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS), help="keep the others' rows")
    options = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with tempfile.TemporaryDirectory() as temporary:
        folders = options.data, options.runs or Path(temporary)
        for study in options.studies:
            if study == "promises":
                results[study] = list(promises(*folders))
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
    for study, write in (("promises", _promise_table), ("shift", _shift_table)):
        if study in results:
            write(results[study])


if __name__ == "__main__":
    main()
