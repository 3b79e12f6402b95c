"""A method in a file of its own, after RUBi (Cadene et al. 2019).

A second classifier sees the question alone. During training its output masks the logits, so that a question whose
wording gives the answer away teaches the model little. Prediction uses the first classifier only.

    python -m fastvqa.train --method examples.rubi:RUBi --question-weight 0.5
    python -m fastvqa.train --method glen --member examples.rubi:RUBi
"""

from torch import Tensor, nn

from fastvqa.methods import Batch, Method, Setting
from fastvqa.settings import Settings


def cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    """Return each question's soft cross-entropy, [B]. Padding has a score of 0, so it adds nothing."""
    return -(batch.score * logits.float().log_softmax(-1).gather(1, batch.target.clamp_min(0))).sum(1)


class RUBi(Method):
    """A linear classifier, trained beside a second one (`blind`) that sees only the question."""

    options = {"question_weight": Setting(1.0, "weight of the question-only loss"), "classifier_dropout": None}
    reads_question = True
    removes_prior = True

    def __init__(self, width: int, counts: Tensor, settings: Settings, question_width: int) -> None:
        super().__init__(width, counts, settings)
        answers = counts.shape[1]
        self.heads["classifier"] = nn.Linear(width, answers)
        self.blind = nn.Sequential(nn.Linear(question_width, width), nn.ReLU(), nn.Linear(width, answers))

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        """Return the input of each head, by its name in `heads`."""
        return {"classifier": x}

    def losses(self, x: Tensor, batch: Batch, progress: Tensor, question: Tensor) -> Tensor:
        """Return each question's loss, [B]: that of the masked logits, plus the question-only classifier's."""
        guess = self.blind(question.detach())  # the question's encoder must not learn the bias
        masked = self.heads["classifier"](x) * guess.sigmoid()
        return cross_entropy(masked, batch) + self.settings.question_weight * cross_entropy(guess, batch)
