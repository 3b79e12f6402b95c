"""`python -m bench.wordings RUN... --half tune|score`: how runs on VQA-Med answer questions in other words.

The wordings are those of wordings.csv, and are model-labelled. Its columns are:

- `kind`: a key of `SAME_MEANING` or of `OTHER_MEANING`, one of `OTHER_SUBJECTS`, or "premise".
- `rewords`: the training wording from which the question was made, if any.
- `half`: "tune" is asked of val's images. "score" is asked of the test split's, and is not for choosing anything.
- `presupposes`: for a premise, which is itself a training wording, the only modalities of which training asks it.
- `otherwise`: its true answer on an image of another modality: "no", or "none" if every answer is wrong.
"""

import argparse
import csv
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastvqa import Predictor, api
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.metrics import Outcomes
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.trained import TrainedModel

from .tables import DOCS, over_seeds, replace_block, table

RISK = 0.1
MAX_IMAGES = 50  # of which one wording is asked
MIN_IMAGES = 5  # with fewer in the test split, a wording is asked of val's
REWORDED_IN_VAL = 200

SAME_MEANING = {
    "paraphrase": "Paraphrases",
    "language": "Other languages",
    "typo": "Typos",
    "form": "Contractions and courtesies",
}
OTHER_MEANING = {"negation": "Negations", "near-word": "Near words"}
OTHER_SUBJECTS = ("swapped-word", "unseen-words", "nonsense", "off-topic")

# VQA-Med's kinds of question that have several wordings. The first pattern that matches names the kind.
TOPICS = {
    "plane": r"\bplane\b",
    "organ": r"\borgan\b|part of the body",
    "abnormality": r"^what .*(abnormal|alarming)",
    "is abnormal": r"abnormal|wrong",
    "is normal": r"\bnormal\b",
    "weighting": r"weighting|flair",
    "modality": r"modality|imaging|kind of|^how |taken with\?",
}
_NAMED_MODALITY = re.compile(r"\b(ct|mri|x-ray|ultrasound|angiogram|mammograph|gastrointestinal|nuclear|pet)\b")
# The modality that the first word of an answer names, as in "xr - plain film".
_ANSWERED_MODALITY = {
    "xr": "x-ray",
    "us": "ultrasound",
    "an": "angiogram",
    "ct": "ct",
    "cta": "ct",
    "mr": "mri",
    "mra": "mri",
    "t1": "mri",
    "t2": "mri",
    "flair": "mri",
}
# The modalities on which a premise may be false. Others are left out, since a PET or an angiogram may be a CT.
_DISTINCT_MODALITIES = {"ct", "mri", "x-ray", "ultrasound"}

Figures = dict[tuple[str, str], float]  # fractions, by the row and the column of a table


class Wording(NamedTuple):
    """A row of wordings.csv."""

    kind: str
    question: str
    rewords: str
    half: str
    presupposes: str
    otherwise: str

    @property
    def label(self) -> str:
        """The row of the tables that counts this wording."""
        if self.kind in OTHER_SUBJECTS:
            return "Other subjects"
        if self.kind != "premise":
            return (SAME_MEANING | OTHER_MEANING)[self.kind]
        if self.otherwise == "no":
            return "False premises, whose answer is no"
        if self.question.startswith("was "):
            return "False premises with no answer, yes/no"
        return "False premises with no answer, open"


class Asked(NamedTuple):
    """A wording, and the real question in whose place it is asked."""

    wording: Wording
    original: Question

    @property
    def question(self) -> Question:
        """The question as a user would ask it. It has references only if some answer is right."""
        question = self.in_words(self.wording.question)
        if self.wording.kind in SAME_MEANING:
            return question
        return question._replace(answers=("no",) if self.wording.otherwise == "no" else ())

    def in_words(self, text: str) -> Question:
        """Return the original with another text, and without the type that a user would not give."""
        return self.original._replace(text=text, type="")


def read_wordings() -> list[Wording]:
    """Return the rows of wordings.csv."""
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        return [Wording(**row) for row in csv.DictReader(file)]


def meaning(text: str) -> tuple[str, str]:
    """Return what equivalent wordings of VQA-Med share: their kind of question, and the modality that they name."""
    text = " ".join(text.split())
    for topic, pattern in TOPICS.items():
        if re.search(pattern, text):
            named = _NAMED_MODALITY.search(text)
            return topic, named[0] if named else ""
    return text, ""


def modality_of(question: Question) -> str:
    """Return the modality of the question's image, if its wording or its answer gives it away, and otherwise ""."""
    topic, named = meaning(question.text)
    if topic in ("modality", "weighting"):
        return _ANSWERED_MODALITY.get(re.split("[ -]", question.answers[0])[0], "")
    return named


class Split:
    """The real questions of a split, indexed so as to find those in whose place a wording can be asked."""

    def __init__(self, questions: Iterable[Question]) -> None:
        self._by_meaning: dict[tuple[str, str], list[Question]] = defaultdict(list)
        self._by_image: dict[str, Question] = {}
        self._modalities: dict[str, str] = {}
        for question in questions:
            self._by_meaning[meaning(question.text)].append(question)
            self._by_image[question.image] = question
            if modality := modality_of(question):
                self._modalities[question.image] = modality

    def suited_to(self, wording: Wording) -> list[Question]:
        """Return the questions that are equivalent to the one it rewords, or else one for each image that suits."""
        if wording.rewords:
            return self._by_meaning[meaning(wording.rewords)]
        if wording.presupposes:
            others = _DISTINCT_MODALITIES - set(wording.presupposes.split())
            return [self._by_image[image] for image, modality in self._modalities.items() if modality in others]
        return list(self._by_image.values())


def draw_questions(wordings: Sequence[Wording], split: Split, val: Split) -> list[Asked]:
    """Pair each wording with a fixed draw of the questions of `split` that suit it, or of val's if those are few."""
    asked = []
    for wording in wordings:
        suited = split.suited_to(wording)
        if len(suited) < MIN_IMAGES:
            suited = val.suited_to(wording)
        random = np.random.default_rng(zlib.crc32(wording.question.encode()))
        asked += [Asked(wording, suited[row]) for row in random.permutation(len(suited))[:MAX_IMAGES]]
    return asked


def reword_val(val: Sequence[Question], paraphrases: Sequence[Wording]) -> list[Question]:
    """Return val with `REWORDED_IN_VAL` of its questions in the words of the paraphrases, which take turns."""
    rows_by_meaning = defaultdict(list)
    for row in np.random.default_rng(0).permutation(len(val)):
        rows_by_meaning[meaning(val[row].text)].append(row)
    texts = {}
    for wording in list(paraphrases) * REWORDED_IN_VAL:
        rows_left = rows_by_meaning[meaning(wording.rewords)]
        if rows_left and len(texts) < REWORDED_IN_VAL:
            texts[rows_left.pop()] = wording.question
    return [question._replace(text=texts.get(row, question.text)) for row, question in enumerate(val)]


def prepare_val(val: Sequence[Question], features: Path, folder: Path) -> Path:
    """Prepare the questions as a user would, from a table and the features of other data. Return the new folder."""
    source = folder / "val.csv"
    with source.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "question", "answer"])
        writer.writerows([question.image, question.text, question.answers[0]] for question in val)
    api.prepare(split={"val": source}, features=features, out=folder / "data")
    return folder / "data"


def measure(trained: TrainedModel, store: FeatureStore | None, rows: Iterable[Question]) -> dict[str, float]:
    """Return the fractions of the questions that are right, answered, answered wrongly and flagged.

    One pass serves with and without a risk, since a model that abstains still gives its best answer.
    """
    questions = Questions.of(rows)
    predictions = trained.predict(questions, store, risk=RISK)
    is_right = np.zeros(len(questions), dtype=bool)
    if questions.is_labelled:
        is_right = Outcomes.of(questions, predictions.answers, None).correct > 0
    return {
        "right": is_right.mean(),
        "answered": predictions.answered.mean(),
        "wrongly": (predictions.answered & ~is_right).mean(),
        "flagged": 1 - predictions.familiar.mean(),
    }


def count_familiar(trained: TrainedModel, store: FeatureStore | None, asked: Sequence[Asked]) -> int:
    """Return how many of the wordings are familiar on most of their images."""
    familiar = trained.predict(Questions.of(item.question for item in asked), store).familiar
    texts = np.array([item.wording.question for item in asked])
    return sum(int(familiar[texts == text].mean() > 0.5) for text in set(texts))


def figures_of(trained: TrainedModel, store: FeatureStore | None, rows: dict[str, list[Question]]) -> Figures:
    """Return what `measure` finds for the questions of each row of a table."""
    figures = {}
    for label, questions in rows.items():
        figures |= {(label, column): value for column, value in measure(trained, store, questions).items()}
    return figures


def rows_as_trained(asked: Sequence[Asked]) -> dict[str, list[Question]]:
    """Return the questions of each kind. Those that keep the meaning are followed by two baselines on their images."""
    rows = defaultdict(list)
    for item in asked:
        label = item.wording.label
        rows[label].append(item.question)
        if item.wording.kind in SAME_MEANING:
            rows[f"{label}: their images' own questions"].append(item.original)
            rows[f"{label}: the wordings that they reword"].append(item.in_words(item.wording.rewords))
    return rows


def rows_after_calibration(asked: Sequence[Asked], held: set[str]) -> dict[str, list[Question]]:
    """Return the questions to ask after `calibrate` on a val that held these paraphrases."""
    rows = defaultdict(list)
    for item in asked:
        kind = item.wording.kind
        if kind == "paraphrase":
            verb = "held" if item.wording.question in held else "lacked"
            rows[f"Paraphrases that val {verb}"].append(item.question)
        elif kind in OTHER_MEANING or kind in OTHER_SUBJECTS:
            rows[item.wording.label].append(item.question)
    return rows


def over_runs(values: Sequence[float], scale: int = 100) -> str:
    """Format one value for each run: their mean and deviation, or the value of a single run."""
    if len(values) == 1:
        return f"{scale * values[0]:.1f}"
    return over_seeds([float(value) for value in values], scale, digits=1)


def table_of(rows: dict[str, list[Question]], runs: Sequence[Figures]) -> list[str]:
    """Return the table of the runs' figures. Questions that have no right answer get no accuracy."""
    cells = []
    for label, questions in rows.items():
        values = [
            over_runs([run[label, column] for run in runs]) for column in ("right", "answered", "wrongly", "flagged")
        ]
        if not questions[0].answers:
            values[0] = ""
            values[2] = ""
        cells.append([label, f"{len(questions):,}", *values])
    header = ["Input", "Questions", "Right, %", f"Answered at {RISK:g}, %", "Answered wrongly, %", "Flagged, %"]
    return table(header, cells)


def calibration_lines(runs: Sequence[Path], evaluator: Evaluator, asked: Sequence[Asked]) -> list[str]:
    """Calibrate each run on a val that holds every other paraphrase, and return the lines on what it answers then."""
    paraphrases = list(dict.fromkeys(item.wording for item in asked if item.wording.kind == "paraphrase"))
    val = reword_val(list(evaluator.split("val")), paraphrases[::2])
    held = {question.text for question in val} & {wording.question for wording in paraphrases}
    asked_of_held = [item for item in asked if item.wording.question in held]
    rows = rows_after_calibration(asked, held)
    figures = []
    familiar_before = []
    familiar_after = []
    with tempfile.TemporaryDirectory() as scratch:
        data = prepare_val(val, Path(evaluator.trained.config.data.path), Path(scratch))
        for number, run in enumerate(runs):
            out = Path(scratch) / f"run-{number}"
            api.calibrate(run, data=data, out=out, device="cpu")
            calibrated = load(out)
            figures.append(figures_of(calibrated, evaluator.store, rows))
            familiar_before.append(count_familiar(load(run), evaluator.store, asked_of_held))
            familiar_after.append(count_familiar(calibrated, evaluator.store, asked_of_held))
    sentence = (
        f"After `calibrate` on val with {REWORDED_IN_VAL} of its questions reworded as {len(held)} of the paraphrases, "
        f"{over_runs(familiar_after, 1)} of those are familiar, against {over_runs(familiar_before, 1)} before:"
    )
    return [sentence, "", *table_of(rows, figures)]


def load(run: Path) -> TrainedModel:
    """Return a run's model, for prepared features."""
    return Predictor(run, "cpu", load_encoder=False).trained


def report(runs: Sequence[Path], half: str) -> list[str]:
    """Ask the runs, which share their training data, one half of the wordings, and return the lines of the results."""
    evaluator = Evaluator(load(runs[0]))
    name = "val" if half == "tune" else "test"
    own = list(evaluator.split(name))
    split = Split(own)
    wordings = [wording for wording in read_wordings() if wording.half == half]
    asked = draw_questions(wordings, split, Split(evaluator.split("val")))
    rows = {f"The {name} split's own questions": own, **rows_as_trained(asked)}
    figures = [figures_of(load(run), evaluator.store, rows) for run in runs]

    opening = f"The {len(wordings)} wordings of the {half} half, each asked of up to {MAX_IMAGES} images of {name}."
    if name == "test":
        too_few = sum(len(split.suited_to(wording)) < MIN_IMAGES for wording in wordings)
        opening += f" For {too_few} of them it has fewer than {MIN_IMAGES}, and val's are asked instead."
    return [
        f"{opening} Runs: {len(runs)}.",
        "",
        *table_of(rows, figures),
        "",
        *calibration_lines(runs, evaluator, asked),
    ]


def main() -> None:
    """Print the results and, with --write, put them into the manual."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="runs on the same prepared VQA-Med")
    parser.add_argument("--half", choices=["tune", "score"], required=True)
    parser.add_argument("--write", action="store_true", help="rewrite the block `wordings` of the manual")
    options = parser.parse_args()
    lines = report(options.runs, options.half)
    print("\n".join(lines))
    if options.write:
        replace_block(DOCS / "benchmarks/confidence.md", "wordings", lines)


if __name__ == "__main__":
    main()
