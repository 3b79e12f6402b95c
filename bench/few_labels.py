"""`python -m bench.few_labels DATA`: what `train --folds 5` makes of small samples of a large labelled data set.

Each draw takes some groups of images from DATA's train split as a user's only labels. The split's other groups are the
unseen images, on which the run's true accuracy is measured.

With `--spoil`, 5% of the labels that recur in a draw are replaced by another such label, from any row or from a row of
the same question type. That needs `pip install cleanlab`, which then ranks the rows from the same probabilities.
"""

import argparse
import csv
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from fastvqa import api
from fastvqa.data.answers import fold
from fastvqa.data.dataset import VQADataset
from fastvqa.data.folder import MANIFEST, SPLIT_SUFFIX, write_folder
from fastvqa.data.folds import Fold, labelled_questions
from fastvqa.data.groups import split_by_group
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.metrics import ece
from fastvqa.runs import cross_validation
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.out_of_fold import Columns
from fastvqa.runs.trained import TrainedModel

SPOILT_FRACTION = 0.05
Distributions = dict[str, dict[str, float]]  # by question's id, the probability of each answer


def write_draw(folder: Path, source: VQADataset, questions: Questions) -> Path:
    """Write prepared data that has only these questions, and links to the source's features."""
    folder.mkdir()
    for file in Path(source.path).resolve().iterdir():
        if file.name != MANIFEST and not file.name.endswith(SPLIT_SUFFIX):
            (folder / file.name).symlink_to(file)
    write_folder(folder, {"train": questions}, source.openings, source.encoder, source.grouping.near)
    return folder


def measure_interval(source: VQADataset, sample: Questions, unseen: Questions, scratch: Path) -> dict[str, float]:
    """Train on the sample, and hold its intervals and its confidence against the unseen questions."""
    data = write_draw(scratch / "data", source, sample)
    start = time.process_time()
    metrics = api.train(data, scratch / "run", folds=5, device="cpu").metrics
    seconds = time.process_time() - start
    trained = TrainedModel.load(RunFolder(scratch / "run"), torch.device("cpu"))
    truth = trained.predict(unseen, source.store).outcomes(unseen)
    Evaluator(trained).fit("val", RunFolder(scratch / "run").read_fingerprints())  # as without --folds
    on_val_alone = trained.predict(unseen, source.store).outcomes(unseen)

    figures = {"CPU seconds": seconds, "unseen": truth.score.mean()}
    for name, entry in {"folds": metrics["cross_validation"], "val": metrics["splits"]["val"]}.items():
        low, high = entry["accuracy_interval"]
        figures |= {name: entry["accuracy"], f"{name} width": high - low}
        figures[f"{name} holds"] = low <= truth.score.mean() <= high
    figures["folds ECE"] = ece(truth.confidence, truth.correct)
    figures["val ECE"] = ece(on_val_alone.confidence, on_val_alone.correct)
    return figures


def spoil(questions: Questions, within_type: bool, seed: int) -> tuple[Questions, set[str]]:
    """Return the questions with some recurring labels replaced by others, and the ids of those."""
    random = np.random.default_rng(seed)
    rows = list(questions)
    counts = Counter(row.answers for row in rows)
    recurring = [row for row in rows if counts[row.answers] > 1]
    spoilt = {}
    for index in random.permutation(len(recurring)):
        row = recurring[index]
        others = [other.answers for other in recurring if other.type == row.type or not within_type]
        others = [answers for answers in others if answers != row.answers]
        if others and len(spoilt) < round(SPOILT_FRACTION * len(recurring)):
            spoilt[row.id] = row._replace(answers=others[random.integers(len(others))])
    return Questions.of(spoilt.get(row.id, row) for row in rows), set(map(str, spoilt))


@contextmanager
def fold_distributions() -> Iterator[Distributions]:
    """Collect the folds' whole distributions, which a run does not keep."""
    distributions: Distributions = {}
    answer_fold = cross_validation.answer_fold

    def also_collect(trained: TrainedModel, data: VQADataset, part: Fold) -> Columns:
        if part.name.startswith("fold"):
            asked = labelled_questions(data)[part.asked]
            answers = list(map(fold, trained.vocabulary.answers))
            for key, row in zip(asked.id, trained.distribution(asked, data.store).exp().tolist(), strict=True):
                distributions[str(key)] = dict(zip(answers, row, strict=True))
        return answer_fold(trained, data, part)

    with patch.object(cross_validation, "answer_fold", also_collect):
        yield distributions


def measure_suspicion(source: VQADataset, sample: Questions, spoilt: set[str], scratch: Path) -> dict[str, float]:
    """Count the spoilt labels among the most suspect tenth of the rows, by our ranking and by each of cleanlab's."""
    from cleanlab.rank import get_label_quality_scores

    with fold_distributions() as distributions:
        api.train(write_draw(scratch / "data", source, sample), scratch / "run", folds=5, device="cpu")
    with (scratch / "run/out_of_fold.csv").open(encoding="utf-8-sig", newline="") as file:
        rankings = {"ours": [row["question_id"] for row in csv.DictReader(file)]}

    ids = np.array(list(map(str, sample.id)))
    names, labels = np.unique([fold(answers[0]) for answers in sample.answers], return_inverse=True)
    probabilities = np.array([[distributions[key].get(name, 0) for name in names] for key in ids])
    # cleanlab takes a label that no fold could learn for a sure mistake, so it is also run without those rows.
    was_learnt = np.array([names[label] in distributions[key] for key, label in zip(ids, labels, strict=True)])
    for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
        order = get_label_quality_scores(labels, probabilities, method=method).argsort(kind="stable")
        rankings[method] = ids[order]
        rankings[f"{method}, learnt labels"] = ids[order[was_learnt[order]]]
    found = {name: len(spoilt.intersection(ranking[: len(ids) // 10])) for name, ranking in rankings.items()}
    return {"spoilt": len(spoilt), **found}


def main() -> None:
    """Print each draw's figures, and then their means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="prepared data with images")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--groups", type=int, default=150, help="groups of images in a draw")
    parser.add_argument("--spoil", choices=("any", "type"), help="where a wrong label comes from")
    options = parser.parse_args()
    logging.getLogger("fastvqa").setLevel(logging.ERROR)
    source = open_data(options.data)
    train = source.grouping.apply(source.split("train"))
    fraction = options.groups / len(train.group_names.distinct())
    draws = []
    for draw in range(options.draws):
        sample, unseen = split_by_group(train, fraction, f"draw {draw}")
        with tempfile.TemporaryDirectory() as scratch:
            if options.spoil:
                figures = measure_suspicion(source, *spoil(sample, options.spoil == "type", draw), Path(scratch))
            else:
                figures = measure_interval(source, sample, unseen, Path(scratch))
        draws.append(figures)
        print(f"draw {draw}:", "; ".join(f"{name} {value:.3g}" for name, value in figures.items()), flush=True)
    print("mean:", "; ".join(f"{name} {np.mean([each[name] for each in draws]):.3g}" for name in draws[0]))


if __name__ == "__main__":
    main()
