"""`python -m bench.choices STUDY...`: how well val chooses the retrieval head's weight, and GLEN's factors.

Each seed draws its own train, val and unseen images from a data set's train split, so no test split is read.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fastvqa.data.folder import MANIFEST
from fastvqa.data.groups import split_by_group
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.retrieval_weight import CANDIDATE_WEIGHTS, choose_retrieval_weight
from fastvqa.runs.encoded_val import encode_val
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.folder import RunFolder

from .confidence import PAGE, finished_run, load, write_splits
from .tables import over_seeds, replace_block, table

# Each cut's source, and the fraction of its training images in each split.
CUTS = {
    "vqa-med-30": ("vqa-med", {"train": 0.3, "val": 0.1, "unseen": 0.3}),
    "vqa-med-10": ("vqa-med", {"train": 0.1, "val": 0.03, "unseen": 0.3}),
    "vqa-rad-55": ("vqa-rad", {"train": 0.55, "val": 0.15, "unseen": 0.3}),
}
RETRIEVAL_SEEDS = (3, 4, 5, 6, 7)
GLEN_SEEDS = (3, 4, 5)
NETWORK_ALONE = {"memory": False, "text_encoder": "none"}
OVERCONFIDENT = {"keep": "last"} | {f"{part}_dropout": 0 for part in ("attention", "question", "feature", "classifier")}


def cut_data(cut: str, seed: int, data: Path, runs: Path) -> Path:
    """Return the folder of this seed's draw of a cut, and write it if it is missing."""
    folder = runs / cut / f"data-{seed}"
    if (folder / MANIFEST).exists():
        return folder
    name, fractions = CUTS[cut]
    source = open_data(data / name)
    rest = source.grouping.apply(source.split("train"))
    fraction_left = 1.0
    splits = {}
    for split, fraction in fractions.items():
        splits[split], rest = split_by_group(rest, min(1, fraction / fraction_left), f"{split} {seed}")
        fraction_left -= fraction
    write_splits(source, splits, folder)
    return folder


def cut_run(cut: str, name: str, seed: int, data: Path, runs: Path, **settings: Any) -> RunFolder:
    """Return the run of that name on this seed's draw of a cut, and train it if it is missing."""
    folder = runs / cut / name / f"seed-{seed}"
    return finished_run(folder, cut_data(cut, seed, data, runs), seed=seed, **NETWORK_ALONE, **settings)


@torch.no_grad()
def accuracy_by_weight(run: RunFolder) -> tuple[dict[float, float], float]:
    """Fit a retrieval head. Return the accuracy on unseen images at each weight, and the weight that val chooses."""
    trained = load(run)
    model = trained.model
    model.settings.memory = True
    evaluator = Evaluator(trained)
    evaluator.fit_retrieval_head()
    head = model.memory

    accuracies = {}
    with encode_val(model, trained.vocabulary, trained.respelled(evaluator.split("unseen")), evaluator.store) as unseen:
        for weight in (*CANDIDATE_WEIGHTS, 0):
            head.weight.fill_(weight)
            accuracies[weight] = unseen.outcomes(unseen.best_answers()[1]).score.mean()
    with encode_val(model, trained.vocabulary, trained.respelled(evaluator.split("val")), evaluator.store) as val:
        model.memory = None
        choose_retrieval_weight(head, val.selection_split())
    return accuracies, head.weight.item() if model.memory else 0


def retrieval(data: Path, runs: Path) -> list[str]:
    """Return the table of what val's choice of the weight loses against the best weight in hindsight."""
    rows = []
    for cut in CUTS:
        results = [accuracy_by_weight(cut_run(cut, "rmlvqa", seed, data, runs)) for seed in RETRIEVAL_SEEDS]
        without = [accuracies[0] for accuracies, _ in results]
        chosen = [accuracies[weight] for accuracies, weight in results]
        best = [max(accuracies.values()) for accuracies, _ in results]
        lost = statistics.fmean(best) - statistics.fmean(chosen)
        weights = ", ".join(f"{weight:g}" for _, weight in results)
        cells = [over_seeds(values, 100, 1) for values in (without, chosen, best)]
        rows.append([cut, weights, *cells, f"{100 * lost:.2f}"])
    return table(["Cut", "Chosen weights", "No retrieval head", "As chosen", "Best in hindsight", "Lost"], rows)


def glen(data: Path, runs: Path) -> list[str]:
    """Return the table of an overconfident baseline and of GLEN, before calibration."""
    rows = []
    for cut in CUTS:
        for method, label in (("baseline", "baseline"), ("glen", "GLEN")):
            settings = OVERCONFIDENT | {"method": method}
            folders = [cut_run(cut, f"overconfident-{method}", seed, data, runs, **settings) for seed in GLEN_SEEDS]
            results = [json.loads(folder.metrics.read_text()) for folder in folders]
            unseen = [result["splits"]["unseen"]["uncalibrated"] for result in results]
            ranks = ", ".join(str(result.get("rank") or "dense") for result in results)
            accuracy = over_seeds([figures["accuracy"] for figures in unseen], 100, 1)
            rows.append([cut, label, ranks, accuracy, over_seeds([figures["ece"] for figures in unseen])])
    return table(["Cut", "Method", "Ranks", "Accuracy", "ECE"], rows)


STUDIES = {"retrieval": retrieval, "glen": glen}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the chosen studies, and write their tables into the manual."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=list(STUDIES))
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds prepared vqa-med and vqa-rad")
    parser.add_argument("--runs", type=Path, default=Path("runs/choices"), help="finished runs there are not repeated")
    options = parser.parse_args(arguments)
    for study in options.studies:
        lines = STUDIES[study](options.data, options.runs)
        print("\n".join(lines))
        replace_block(PAGE, f"choices-{study}", lines)


if __name__ == "__main__":
    main()
