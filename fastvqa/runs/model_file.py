"""Writes and reads model.safetensors, which holds a finished model with its calibration.

Its tensors are those of the `Scorer`, the module that wraps the model. Its JSON metadata has three keys: "fitted", the
`FitResults`; "correctness", the calibration's state apart from tensors; and "vocabulary", that file's checksum.

GLEN replaces the last layers of its members, the heads, by low-rank factors. The dense heads from before that go in a
file of their own, so that another rank can be chosen later.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec
from fastvqa.reliability.metrics import Thresholds
from fastvqa.reliability.multiple_choice import OPEN
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.reliability.retrieval import load_retrieval_head
from fastvqa.reliability.risk import RiskBound
from fastvqa.reliability.scorer import Scorer
from fastvqa.runs.folder import RunFolder
from fastvqa.utils.files import read_tensors, reading, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors, within

_HEADS = ".method.heads."  # in the name of every tensor of a last layer


@dataclass
class FitResults:
    """What training and calibration found, apart from tensors. The fields are stored keys.

    Attributes:
        training: The back end, the precision, the steps and the seconds, as metrics.json shows them.
        history: The loss and the val accuracy of each epoch.
        val: The `split_checksum` of the questions on which the model was calibrated.
        rank: The rank of the factorised heads. None if they are dense.
        trials: The rank, the accuracy and the calibration error of each rank that was tried.
        thresholds: For each cost of a wrong answer, the confidence that maximises the effective reliability, Φ.
        risk: The tested thresholds behind the risk guarantee. None if none were tested.
        notes: Sentences for the user, on what was left out of val and whether it was too small.
        related: For each split of the calibration data, by its checksum of names, how many questions overlap training.
        rank_chosen_on: The checksum of a val all of which chose the rank, and the number of ranks compared. None
            unless an early release chose the rank.
        forms: The question formats that were common in val. The confidence and the guarantee hold only for those.
        cross_validation: That entry of metrics.json. None without `--folds`, and once the run is calibrated anew.
    """

    training: dict[str, Any]
    history: list[dict[str, Any]]
    val: int = 0
    rank: int | None = None
    trials: Sequence[Sequence[float]] = ()
    thresholds: Thresholds = field(default_factory=dict)
    risk: RiskBound | None = None
    notes: Sequence[str] = ()
    related: dict[str, int] = field(default_factory=dict)
    rank_chosen_on: Sequence[int] | None = None
    forms: Sequence[int] = (OPEN,)
    cross_validation: dict[str, Any] | None = None

    @property
    def had_choices(self) -> bool:
        """Whether val was anything but open questions."""
        return list(self.forms) != [OPEN]


def head_tensors(scorer: Scorer) -> dict[str, Tensor]:
    """Return the tensors of the model's heads, under the names that they are stored by."""
    return {name: tensor for name, tensor in named_tensors(scorer).items() if _HEADS in name}


def write_model(
    folder: RunFolder, scorer: Scorer, vocabulary: Vocabulary, fitted: FitResults, dense_heads: dict[str, Tensor]
) -> None:
    """Write the backbone's own files, any dense heads, and last the model, whose presence says that all are there."""
    scorer.model.backbone.save(folder.backbone)
    if dense_heads:
        write_tensors(folder.heads, dense_heads, None)
    metadata = {
        "fitted": asdict(fitted),
        "correctness": scorer.calibration.metadata(),
        "vocabulary": vocabulary.checksum(),
    }
    write_tensors(folder.model, named_tensors(scorer), metadata)


class StoredModel:
    """The contents of a finished run's files, from which to build its modules and then fill them.

    With `dense`, the dense heads take the place of factorised ones, if the folder has kept them.
    """

    def __init__(self, folder: RunFolder, dense: bool) -> None:
        self._folder = folder
        self.config = folder.read_config()
        self._tensors, self._metadata = folder.read_model()
        self.vocabulary = folder.read_vocabulary(self._metadata["vocabulary"])
        with reading(folder.model):
            self._answer_counts = self._tensors["model.counts"]
            self.fitted = FitResults(**self._metadata["fitted"])
            if self._metadata["fitted"]["risk"]:
                self.fitted.risk = RiskBound(**self._metadata["fitted"]["risk"])
        if dense and self.fitted.rank and folder.heads.exists():
            dense_heads, _ = read_tensors(folder.heads)
            self._tensors = {name: tensor for name, tensor in self._tensors.items() if _HEADS not in name} | dense_heads
            self.fitted.rank = None
            self.fitted.trials = ()

    def build_model(self) -> VQAModel:
        """Build a model of the stored shapes, on the CPU. Its weights are random until `restore` fills them."""
        config = self.config
        spec = Spec(config.settings, self.vocabulary.words, config.region_width, self._folder.backbone)
        model = VQAModel(spec, self._answer_counts, config.shares_frozen)
        if self.fitted.rank:
            low_rank_heads = []
            for head in model.heads():
                answers, width = head.weight.shape
                rank = min(self.fitted.rank, width, answers)
                low_rank_heads.append(fk.LowRankHead(width, answers, rank, bias=head.bias is not None))
            model.install(low_rank_heads)
        retrieval_tensors = within("model.memory", self._tensors)
        if retrieval_tensors:
            model.memory = load_retrieval_head(retrieval_tensors)
        return model

    def build_detector(self) -> OutOfDistributionDetector | None:
        """Build the out-of-distribution detector, if the run has one."""
        tensors = within("familiarity", self._tensors)
        return OutOfDistributionDetector(tensors) if tensors else None

    def restore(self, scorer: Scorer) -> None:
        """Copy the stored weights and calibration into a scorer of the built model and detector."""
        copy_into(named_tensors(scorer), self._tensors, self._folder.model)
        scorer.calibration.load_metadata(self._metadata["correctness"])
