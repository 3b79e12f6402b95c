"""A finished model with its calibration: fitting it, saving it, loading it, and asking it questions."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.question import Question
from fastvqa.data.sampling import with_swapped_images
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.device import reseed
from fastvqa.engine.kernel_check import KernelCheck
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec
from fastvqa.reliability import prior as priors
from fastvqa.reliability.calibration import ValContext
from fastvqa.reliability.metrics import Outcomes, Thresholds
from fastvqa.reliability.multiple_choice import OPEN, restrict_to_choices
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.reliability.rank import choose_rank
from fastvqa.reliability.retrieval import load_retrieval_head
from fastvqa.reliability.risk import DELTA, Guarantee, RiskBound, choose_thresholds
from fastvqa.reliability.scorer import Scorer, Scores
from fastvqa.runs.config import RunConfig
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.inference import (
    collator_for,
    distances_from,
    encode_val,
    encoded_batches,
    evaluation_batch_size,
    knows_a_word,
    map_batches,
)
from fastvqa.runs.predictions import Predictions
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_tensors, reading, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors, within

_HEADS = ".method.heads."  # in the names of the last layers' tensors


@dataclass
class FitResults:
    """What training and val decided, apart from tensors. The fields are keys of the stored format."""

    training: dict[str, Any]  # back end, precision, steps and seconds
    history: list[dict[str, Any]]
    val: int = 0  # `checksum` of the questions on which the calibration was fitted
    rank: int | None = None
    trials: Sequence[Sequence[float]] = ()  # rank, accuracy and ECE
    thresholds: Thresholds = field(default_factory=dict)  # for Φ, by cost
    risk: RiskBound | None = None  # None if no thresholds were tested
    notes: Sequence[str] = ()  # what was left out of val, and whether it was too small
    # By the `checksum` of each split of val's data, how many of its questions are about what was trained on.
    related: dict[str, int] = field(default_factory=dict)
    # The `checksum` of a val whose testing part helped to choose the rank, and among how many ranks.
    rank_chosen_on: Sequence[int] | None = None
    forms: Sequence[int] = (OPEN,)  # those of val's questions, to which alone the confidence and the promise apply

    @property
    def had_choices(self) -> bool:
        """Whether val was anything but open questions."""
        return list(self.forms) != [OPEN]


class TrainedModel:
    def __init__(
        self,
        record: RunConfig,
        vocabulary: Vocabulary,
        model: VQAModel,
        fitted: FitResults,
        familiarity: OutOfDistributionDetector | None = None,
    ) -> None:
        self.config, self.vocabulary, self.model, self.fitted = record, vocabulary, model, fitted
        self.scorer = Scorer(model, familiarity, fitted.forms)
        self.dense_heads: dict[str, Tensor] = {}  # the last layers before factorising, for `save` to keep
        self._kernel_check = KernelCheck(model)

    def checked_kernels(
        self, questions: Sequence[Question], store: FeatureStore | None
    ) -> AbstractContextManager[None]:
        """Returns the context in which to run the model on these questions: plain PyTorch if a GPU's kernels fail."""
        first = questions[: evaluation_batch_size(self.model)]

        def make_batch() -> Batch:
            return collator_for(self.model, self.vocabulary, first, store).batch(np.arange(len(first)))

        return self._kernel_check.context(len(first), make_batch)

    def fit(
        self,
        val: Sequence[Question],
        store: FeatureStore | None,
        origin: ValContext,
        *,
        factorise: bool = False,
        scratch: Path | None = None,
    ) -> None:
        """Fits the confidence and the thresholds. With `factorise`, it first chooses the rank."""
        model, fitted = self.model, self.fitted
        reseed(model.settings.seed, model.device)
        self.scorer = Scorer(model, self.scorer.familiarity)
        with (
            self.checked_kernels(val, store),
            encode_val(model, self.vocabulary, val, store, scratch, self.scorer.familiarity) as encoded,
        ):
            memory, model.memory = model.memory, None  # the rank and the methods are fitted to the network alone
            if factorise:
                dense = {name: tensor for name, tensor in named_tensors(self.scorer).items() if _HEADS in name}
                was_dense = not isinstance(model.heads()[0], fk.LowRankHead)
                # The ranks would take several builds of Triton's kernels, none of which has been checked.
                with fk.backend("reference") if fk.backend_for(model.counts) == "triton" else nullcontext():
                    fitted.rank, fitted.trials = choose_rank(encoded)
                self._kernel_check.forget_passes()
                self.dense_heads = dense if was_dense and fitted.rank else {}
            with self.checked_kernels(val, store):
                predictions = Predictions(self.vocabulary, encoded.questions, self.scorer.fit(encoded, origin, memory))
        outcomes, fitted.forms = predictions.outcomes(encoded.questions), self.scorer.formats
        # If the testing pictures helped to choose among several ranks, the bound must hold for all of them at once.
        chosen_on, ranks = fitted.rank_chosen_on or (None, 1)
        delta, calibration = DELTA / ranks if chosen_on == fitted.val else DELTA, self.scorer.calibration
        fitted.thresholds, fitted.risk = choose_thresholds(
            outcomes, calibration.selection_fraction, calibration.can_overfit, delta, origin.overlapping_groups
        )

    def save(self, folder: RunFolder) -> None:
        self.model.backbone.save(folder.backbone)
        if self.dense_heads:
            write_tensors(folder.heads, self.dense_heads, None)
        notes = {"fitted": asdict(self.fitted), "correctness": self.scorer.calibration.metadata()}
        write_tensors(folder.model, named_tensors(self.scorer), notes | {"vocabulary": self.vocabulary.checksum()})

    @classmethod
    def load(cls, folder: RunFolder, device: torch.device, dense: bool = False) -> "TrainedModel":
        """With `dense`, factorised heads are loaded as they were trained, if the folder kept them."""
        record, (tensors, notes) = folder.read_config(), folder.read_model()
        vocabulary = folder.read_vocabulary(notes["vocabulary"])
        with reading(folder.model):
            fitted, counts = FitResults(**notes["fitted"]), tensors["model.counts"]
            fitted = replace(fitted, risk=notes["fitted"]["risk"] and RiskBound(**notes["fitted"]["risk"]))
        if dense and fitted.rank and folder.heads.exists():
            tensors = {name: t for name, t in tensors.items() if _HEADS not in name} | read_tensors(folder.heads)[0]
            fitted.rank, fitted.trials = None, ()
        with torch.random.fork_rng(devices=[]):
            spec = Spec(record.settings, vocabulary.words, record.region_width, folder.backbone)
            model = VQAModel(spec, counts, record.shares_frozen)
            if fitted.rank:
                shapes = [(head.weight.shape, head.bias is not None) for head in model.heads()]
                model.install([fk.LowRankHead(m, c, min(fitted.rank, m, c), bias=bias) for (c, m), bias in shapes])
            summary, recalled = within("familiarity", tensors), within("model.memory", tensors)
            model.memory = load_retrieval_head(recalled) if recalled else None
            trained = cls(record, vocabulary, model, fitted, OutOfDistributionDetector(summary) if summary else None)
        copy_into(named_tensors(trained.scorer), tensors, folder.model)
        trained.scorer.calibration.load_metadata(notes["correctness"])
        trained.scorer.to(device).eval()
        return trained

    @property
    def needs_encoder(self) -> bool:
        """Whether a picture reaches it through a pretrained encoder."""
        encoder = self.config.encoder
        return encoder is not None and encoder.is_model and not self.model.backbone.reads_pixels

    def guarantee(self, risk: float, prior: str = "train") -> Guarantee:
        if prior != "train":
            raise InputError(
                f"--risk cannot go with --prior {prior}: the thresholds were tested on uncorrected answers. "
                "For a promise under another prior, give labelled questions from it to `python -m fastvqa.calibrate`"
            )
        if self.fitted.risk is None:
            raise InputError(
                "this run has no tested thresholds of risk. "
                "`python -m fastvqa.calibrate RUN --out NEW_RUN` tests them, without training"
            )
        return self.fitted.risk.guarantee(risk)

    def predict(
        self,
        questions: Sequence[Question],
        store: FeatureStore | None,
        *,
        prior: str = "train",
        top: int = 1,
        risk: float | None = None,
    ) -> Predictions:
        """The `top` best answers to each question about the images of `store`."""
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        promise = None if risk is None else self.guarantee(risk, prior)
        collator = collator_for(self.model, self.vocabulary, questions, store)
        known = knows_a_word(self.model, self.vocabulary, questions)
        choices = self.vocabulary.choices(questions).to(self.model.device)
        distances = distances_from(self.scorer.familiarity, questions)

        def compute(rows: Tensor, batch: Batch, features: list[Tensor]) -> Scores:
            own_shift = None if shift is None else shift[batch.group]
            return self.scorer(features, known[rows], distances(rows, batch, features), choices[rows], own_shift, top)

        with self.checked_kernels(questions, store):
            shift = None if prior == "train" else self._log_ratio(prior, collator)
            scores = Scores(*map_batches(self.model, collator, compute))
        if len(broken := (scores.confidence + scores.uncalibrated_confidence).isnan().nonzero()):
            raise InputError(f"the model's output for question {questions[int(broken[0])].id} is not finite")
        return Predictions(self.vocabulary, questions, scores, promise)

    def distribution(self, questions: Sequence[Question], store: FeatureStore | None) -> Tensor:
        """The log-probabilities [N, C + K] by which it chooses its answers, in this process alone."""
        collator = collator_for(self.model, self.vocabulary, questions, store)
        with self.checked_kernels(questions, store):
            (log_p,) = map_batches(self.model, collator, lambda _, __, x: [self.scorer.log_probabilities(x)], False)
        return restrict_to_choices(log_p, self.vocabulary.choices(questions))

    def outcomes(self, questions: Sequence[Question], store: FeatureStore | None, prior: str = "train") -> Outcomes:
        """How it fares on answered questions, also with their pictures shuffled."""
        outcomes = self.predict(questions, store, prior=prior).outcomes(questions)
        shuffled = with_swapped_images(questions) if store else []
        blind = Outcomes.of(questions, self.predict(shuffled, store, prior=prior).answers, None) if shuffled else None
        is_rare = self.vocabulary.have_rare_answers(questions, self.model.counts.cpu())
        return replace(outcomes, shuffled_score=blind.score if blind else None, is_rare=is_rare)

    @torch.no_grad()
    def _log_ratio(self, prior: str, collator: Collator) -> Tensor:
        old = self.scorer.prior
        new = priors.uniform_prior(old) if prior == "uniform" else self._estimated_prior(collator)
        return priors.log_ratio(new, old, self.model.counts)

    def _estimated_prior(self, collator: Collator) -> Tensor:
        old = self.scorer.prior
        seen = (old > 0).cpu()
        pieces: list[list[Tensor]] = [[torch.empty(0, int(columns.sum()))] for columns in seen]
        for _, batch, features in encoded_batches(self.model, collator, shared=False):
            probability, group = self.scorer.log_probabilities(features).exp().cpu(), batch.group.cpu()
            for index in group.unique().tolist():
                pieces[index].append(probability[group == index][:, seen[index]])
        return priors.estimate_prior([torch.cat(parts) for parts in pieces], old.cpu()).to(old.device)
