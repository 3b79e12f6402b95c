"""`python -m bench.text_encoder DATA`: cross-validates a default run with and without the text encoder.

The training split of DATA is dealt into folds by group. A synthetic language stands for one that the text encoder
cannot read: the same questions, with each letter replaced by another.
"""

import argparse
import json
import string
import tempfile
import zlib
from pathlib import Path

import numpy as np

from fastvqa import api
from fastvqa.data.groups import group_indices
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.models.text_encoder import DEFAULT_TEXT_ENCODER, NO_TEXT_ENCODER
from fastvqa.report.comparison import paired_bootstrap

from .tables import DOCS, over_seeds, replace_block, table

FOLDS = 4
SEEDS = (1, 2, 3)
LETTERS = string.ascii_lowercase
LANGUAGES = {
    "English": str.maketrans("", ""),
    "a synthetic language": str.maketrans(LETTERS, LETTERS[7:] + LETTERS[:7]),
}


def prepare_fold(questions: Questions, is_test: np.ndarray, language: str, data: Path, out: Path) -> Path:
    """Prepare `questions` in a language, with those of `is_test` as the test split, on the features of `data`."""
    rows = [
        {
            "question_id": row,
            "image": question.image,
            "question": question.text.lower().translate(LANGUAGES[language]),
            "answer": question.answers[0],
            "split": "test" if is_test[row] else "train",
        }
        for row, question in enumerate(questions)
    ]
    source = out.with_suffix(".json")
    source.write_text(json.dumps(rows))
    api.prepare(source, features=data, out=out)
    return out


def out_of_fold_scores(data: Path, questions: Questions, language: str) -> dict[str, np.ndarray]:
    """Return each question's score [seeds, questions] under a run that did not see its group, by text encoder."""
    folds = np.array([zlib.crc32(name.encode()) % FOLDS for name in questions.group_names])
    scores = {name: np.zeros((len(SEEDS), len(questions))) for name in (NO_TEXT_ENCODER, DEFAULT_TEXT_ENCODER)}
    for fold in range(FOLDS):
        with tempfile.TemporaryDirectory() as folder:
            prepared = prepare_fold(questions, folds == fold, language, data, Path(folder) / "data")
            for index, name in enumerate(scores):
                runs = Path(folder) / f"runs-{index}"
                api.train(prepared, runs, seeds=SEEDS, text_encoder=name)
                for seed, run in enumerate(api.evaluate(runs, split="test").runs):
                    scores[name][seed, folds == fold] = run.outcomes["test"].score
    return scores


def main() -> None:
    """Cross-validate in each language, and rewrite the block `text-encoder` of the manual."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="prepared VQA-RAD")
    data = parser.parse_args().data
    questions = open_data(data).split("train")
    lines = []
    for language in LANGUAGES:
        without, with_it = out_of_fold_scores(data, questions, language).values()
        gain, low, high = paired_bootstrap((with_it - without).mean(0), group_indices(questions))
        accuracies = [over_seeds(scores.mean(1).tolist(), 100, 1) for scores in (without, with_it)]
        lines.append([language, *accuracies, f"{100 * gain:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"])
    header = ["Questions in", "Without a text encoder", "With it", "Gain, and its 95% interval"]
    replace_block(DOCS / "benchmarks/accuracy.md", "text-encoder", table(header, lines))


if __name__ == "__main__":
    main()
