"""What the engine asks of a method."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.settings import Configurable, Options, Setting, Settings


class Method(nn.Module, Configurable):
    """Owns the heads on a backbone's output x [B, M], their loss and the probabilities they give.

    Prediction runs `head_inputs`, each of `heads`, then `combine`. A head is linear, with `weight` [C, M] and
    `bias`, so that GLEN can factorise it.
    """

    options: ClassVar[Options] = {"classifier_dropout": Setting(0.5, "dropout in the classifier", high=0.99)}
    # If set, the constructor also gets `question_width`, and `losses` the question's own encoding [B, question_width].
    reads_question = False
    removes_prior = False  # if set, the memory gets no credit for bringing the answers' prior back
    fitted_buffers: Sequence[str] = ()  # those that `fit` sets, which a run that starts from this one does not copy

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        """`counts` [types + 1, C] says how often training gives each answer to each question type."""
        super().__init__()
        self.settings = settings
        self.heads: Any = nn.ModuleDict()

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        """[B], 0 where a row has no label. `progress` is the share of training that is done."""
        raise NotImplementedError

    def batch_term(self, x: Tensor, batch: Batch) -> Tensor | float:
        """A loss of the whole batch, over all processes, that belongs to no one sample.

        Under --accumulate, `batch` holds the questions of all parts, and no images.
        """
        return 0.0

    def unclipped_parameters(self) -> Iterator[nn.Parameter]:
        """Those that gradient clipping leaves out."""
        return iter(())

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def logits(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.heads[name](z) for name, z in inputs.items()}

    def combine(self, logits: dict[str, Tensor]) -> Tensor:
        """Log-probabilities [B, C]."""
        (only,) = logits.values()
        return only.log_softmax(-1)

    def fit(self, inputs: dict[str, Tensor], target: Tensor, score: Tensor) -> None:
        """Fits on the head inputs of val whatever `combine` needs to give probabilities."""
