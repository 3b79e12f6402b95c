"""The base class of methods, which says what the engine asks of one.

Shapes use B for a batch's questions, M for the backbone's width, C for the classes and A for a question's labels.
"""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.settings import Configurable, Options, Setting, Settings


class Method(nn.Module, Configurable):
    """The heads on a backbone's output x [B, M], their loss, and the probabilities that they give.

    A subclass puts its last layers in `heads`, and defines `losses` and `head_inputs`. Training calls `losses` and
    `batch_term`. Prediction calls `head_inputs`, then each head, and then `combine`.

    Args:
        width: M.
        counts: [types + 1, C]: how often training gives each answer to each type of question. The last row is for
            questions of no known type.
        settings: The run's settings, with those that `options` declares.

    Attributes:
        heads: The last layers, by name. Each is linear, with `weight` [C, inputs] and `bias`, so that GLEN can
            factorise it.
        reads_question: If set, the constructor also gets `question_width`, and `losses` also gets `question`, the
            question's own encoding [B, question_width].
        removes_prior: Set this if the method is meant to unlearn the answers' prior. The retrieval head then plays
            down each type's commonest answers, and gets no credit for bringing that prior back.
        fitted_buffers: The names of the buffers that `fit` sets. A run that starts from this one does not copy them.
    """

    options: ClassVar[Options] = {"classifier_dropout": Setting(0.5, "dropout in the classifier", high=0.99)}
    reads_question = False
    removes_prior = False
    fitted_buffers: Sequence[str] = ()

    def __init__(self, width: int, counts: Tensor, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.heads: Any = nn.ModuleDict()

    def losses(self, x: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        """Return each question's loss.

        Args:
            x: [B, M], the backbone's output.
            batch: The questions, with their labels in `target` and `score`.
            progress: A 0-d tensor with the fraction of training that is done.

        Returns:
            [B], with 0 where a row has no label.
        """
        raise NotImplementedError

    def batch_term(self, x: Tensor, batch: Batch) -> Tensor | float:
        """Return a loss that belongs to the whole batch, over all processes, and to no one question. By default, 0.

        Under --accumulate, `x` and `batch` hold the questions of all micro-batches, and `batch` has no images.
        """
        return 0.0

    def unclipped_parameters(self) -> Iterator[nn.Parameter]:
        """Return the parameters that gradient clipping leaves out. By default, none."""
        return iter(())

    def head_inputs(self, x: Tensor) -> dict[str, Tensor]:
        """Return the input [B, inputs] of each head, by its name in `heads`, given the backbone's output [B, M]."""
        raise NotImplementedError

    def logits(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each head's logits [B, C], given what `head_inputs` returned."""
        return {name: self.heads[name](head_input) for name, head_input in inputs.items()}

    def combine(self, logits: dict[str, Tensor]) -> Tensor:
        """Return log-probabilities [B, C], given each head's logits. A method with several heads must override it."""
        (only_logits,) = logits.values()
        return only_logits.log_softmax(-1)

    def fit(self, inputs: dict[str, Tensor], target: Tensor, score: Tensor) -> None:
        """Fit on val whatever `combine` needs to give probabilities, such as a temperature. By default, nothing.

        Args:
            inputs: What `head_inputs` returned for N questions of val.
            target: [N, A], their answers' classes, padded with a negative number.
            score: [N, A], the soft targets of those answers.
        """
