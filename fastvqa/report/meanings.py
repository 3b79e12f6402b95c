"""What each figure in a table means, for a reader who does not know the papers."""

from collections.abc import Sequence

from fastvqa.reliability.interval import INTERVAL_LEVEL
from fastvqa.reliability.metrics import COSTS, RISKS
from fastvqa.report.comparison import OUT_OF_FOLD, Row
from fastvqa.utils.console import Table

COMPARED_RISKS = (0.1, 0.2)  # at which a comparison shows the coverage

CALIBRATION = (
    "Calibration turns a model's raw scores into the chance that an answer is right. The mean confidence should then "
    "be near the accuracy, and ECE, the usual gap between the two, near 0. AUC is the mean error rate as ever less "
    "confident answers are let in."
)
GUARANTEES = (
    "Under --risk, the model abstains where it is unsure. Risk is the error rate among the answers that it gives, and "
    "coverage the percentage of questions that it answers."
)

_BY_HEADING = {
    "questions": "How many were scored",
    "seeds": "Runs averaged; ± is their standard deviation",
    "accuracy": "Right answers, with any partial credit",
    f"{INTERVAL_LEVEL:.0%} interval": "Likely range of the accuracy on new images like these",
    f"difference [{INTERVAL_LEVEL:.0%}]": (
        "Accuracy less that of the first row on the same questions. If its interval holds 0, the difference may be "
        "the luck of these images. The luck of the seeds is not in it"
    ),
    "confidence": "Mean confidence, best near the accuracy",
    "ECE": "Calibration error: the gap between confidence and accuracy; 0 is best",
    "OC": "Overconfidence: the mean confidence in wrong answers; lower is better",
    "AUC": "Area under the risk–coverage curve: the mean error rate, from answering few questions to all",
    f"C@{RISKS[0]:.0%}": f"Coverage: the most it could answer with {RISKS[0]:.0%} errors, in hindsight",
    **{f"C@{risk:.0%}": f"The same with {risk:.0%} errors" for risk in RISKS[1:]},
    f"Φ{COSTS[0]}": f"Effective reliability: mean reward if a right answer earns 1, and a wrong one costs {COSTS[0]}",
    **{f"Φ{cost}": f"The same if a wrong one costs {cost}" for cost in COSTS[1:]},
    **{f"answered at {risk:.0%}": f"Questions answered under --risk {risk}" for risk in COMPARED_RISKS},
}


def meaning(heading: str) -> str:
    """Return the meaning of a figure. An answer type's heading is its name in brackets."""
    if heading.startswith("("):
        return "Accuracy on this type of answer"
    return _BY_HEADING[heading]


def legend(tables: Sequence[Table]) -> Table:
    """Return the meaning of each column of figures in these tables."""
    lines = [[heading, meaning(heading)] for table in tables for heading in table.header[table.labels :]]
    return Table(["figure", "meaning"], lines, ends_in_text=True)


def footnote(rows: Sequence[Row]) -> str:
    """Return the sentences that go under a table of these rows: its units, and what its marks mean."""
    sentences = ["Rates are in percent."]
    if any("ece" in row.metrics for row in rows):
        sentences = ["Rates are in percent, but ECE and OC run from 0 to 1."]
    if any(row.fitted for row in rows):
        sentences.append("The confidence was fitted on questions marked (fitted), so their figures flatter the model.")
    if any(row.split == OUT_OF_FOLD for row in rows):
        sentences.append("Out of fold, each question was answered by a model that was not trained on it.")
    return " ".join(sentences)
