"""A trained model with its calibration, which answers questions with a confidence and, if asked, a risk guarantee.

A risk guarantee is a threshold, tested on val, such that the answers that pass it are wrong at most at a given rate.
A store holds the features of the questions' images, and is None for a model that sees no images.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.data.columns import Column
from fastvqa.data.questions import Questions
from fastvqa.data.sampling import with_swapped_images
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.device import reseed
from fastvqa.engine.kernel_check import KernelCheck
from fastvqa.methods.model import VQAModel
from fastvqa.reliability.calibration import ValContext
from fastvqa.reliability.encoded import EncodedQuestions
from fastvqa.reliability.learn_then_test import choose_thresholds
from fastvqa.reliability.metrics import Floats, Outcomes
from fastvqa.reliability.multiple_choice import restrict_to_choices
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.reliability.rank import choose_rank
from fastvqa.reliability.respelling import Respeller
from fastvqa.reliability.risk import DELTA, Guarantee
from fastvqa.reliability.scorer import Scorer, Scores, ranked_log_probabilities
from fastvqa.reliability.suspicion import label_chances
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs import migrations
from fastvqa.runs.config import RunConfig
from fastvqa.runs.doubts import Doubts
from fastvqa.runs.encoded_val import encode_val
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.inference import (
    EncodedBatch,
    collator_for,
    distances_from_training,
    evaluation_batch_size,
    has_known_word,
    map_batches,
)
from fastvqa.runs.model_file import FitResults, StoredModel, head_tensors, write_model
from fastvqa.runs.predictions import Predictions
from fastvqa.runs.prior_shift import prior_shift
from fastvqa.utils.errors import InputError


class TrainedModel:
    """A model whose weights are final. It is ready to answer once it has been loaded, or calibrated by `fit`.

    Attributes:
        config: The run config.
        vocabulary: The words and the answers that the model knows.
        model: The network.
        fitted: What training and calibration found, apart from tensors.
        scorer: The module that wraps `model` with its calibration and its out-of-distribution detector.
        dense_heads: GLEN's last layers from before they were factorised, for `save` to keep. Usually empty.
    """

    def __init__(
        self,
        config: RunConfig,
        vocabulary: Vocabulary,
        model: VQAModel,
        fitted: FitResults,
        detector: OutOfDistributionDetector | None = None,
    ) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self.model = model
        self.fitted = fitted
        self.scorer = Scorer(model, detector, fitted.forms)
        self.dense_heads: dict[str, Tensor] = {}
        self._kernel_check = KernelCheck(model)

    @classmethod
    def load(cls, folder: RunFolder, device: torch.device, dense: bool = False) -> "TrainedModel":
        """Load a finished run. With `dense`, factorised heads are loaded as they were trained, if the run kept them."""
        stored = StoredModel(folder, dense)
        with torch.random.fork_rng(devices=[]):  # building draws initial weights, which must not disturb the caller
            model = stored.build_model()
            trained = cls(stored.config, stored.vocabulary, model, stored.fitted, stored.build_detector())
        stored.restore(trained.scorer)
        trained.scorer.to(device).eval()
        return trained

    def save(self, folder: RunFolder) -> None:
        """Write the model's files into `folder`. The config and the vocabulary are for `RunFolder.start` to write."""
        write_model(folder, self.scorer, self.vocabulary, self.fitted, self.dense_heads)

    @property
    def needs_encoder(self) -> bool:
        """Whether an image must go through a pretrained encoder before the model can read it."""
        encoder = self.config.encoder
        return encoder is not None and encoder.is_model and not self.model.backbone.reads_pixels

    @property
    def takes_images(self) -> bool:
        """Whether the model can be asked about an image itself, and not only about imported features."""
        return self.needs_encoder or self.model.backbone.reads_pixels

    @property
    def respeller(self) -> Respeller | None:
        """What corrects a question's form. A model whose thresholds were tested without one has none."""
        detector = self.scorer.familiarity
        if detector is None or not detector.tests_meaning:
            return None
        return detector.respeller(self.vocabulary.words)

    def respelled(self, questions: Questions) -> Questions:
        """Return the questions as the model reads them: without typos, courtesies, and contractions that it lacks."""
        respeller = self.respeller
        return respeller(questions) if respeller else questions

    def checked_kernels(self, questions: Questions, store: FeatureStore | None) -> AbstractContextManager[None]:
        """Return the context in which to run the model on these questions.

        On a GPU, their first batch checks the fused kernels against plain PyTorch, which is used if the kernels fail.
        """
        first = questions[: evaluation_batch_size(self.model)]

        def make_batch() -> Batch:
            return collator_for(self.model, self.vocabulary, first, store).batch(np.arange(len(first)))

        return self._kernel_check.context(len(first), make_batch)

    def fit(
        self,
        val: Questions,
        store: FeatureStore | None,
        context: ValContext,
        *,
        factorise: bool = False,
        scratch: Path | None = None,
    ) -> None:
        """Calibrate the model afresh: fit its confidence on `val`, and then choose and test its thresholds.

        Args:
            val: Labelled questions that have passed the leakage check.
            store: Their images.
            context: How these questions relate to the training data.
            factorise: Whether first to choose a rank, and replace the heads by factors of that rank.
            scratch: The folder for a temporary file of val's features.
        """
        model = self.model
        detector = self.scorer.familiarity
        val = self.respelled(val)
        if detector:  # this decides which questions may be answered, so the risk-calibration split has no say
            detector.learn_wordings(val[selection_mask(val)], model.settings.min_word_groups)
        reseed(model.settings.seed, model.device)
        self.scorer = Scorer(model, detector)
        with (
            self.checked_kernels(val, store),
            encode_val(model, self.vocabulary, val, store, scratch, detector) as encoded,
        ):
            # The rank and the methods are fitted to the network alone. The scorer puts this head back if it helps.
            retrieval_head = model.memory
            model.memory = None
            if factorise:
                self._factorise(encoded)
            with self.checked_kernels(val, store):  # again, since factorised heads run other kernels
                scores = self.scorer.fit(encoded, context, retrieval_head)
        self.fitted.forms = self.scorer.formats
        outcomes = Predictions(self.vocabulary, encoded.questions, scores).outcomes(encoded.questions)
        self._choose_thresholds(outcomes, context)

    def _factorise(self, val: EncodedQuestions) -> None:
        """Choose the heads' rank on `val` and factorise them. Keep the dense heads, if that is what they were."""
        heads_before = head_tensors(self.scorer)
        were_dense = not isinstance(self.model.heads()[0], fk.LowRankHead)
        # Each rank would need its own build of Triton's kernels, and none of those has been checked.
        uses_triton = fk.backend_for(self.model.counts) == "triton"
        with fk.backend("reference") if uses_triton else nullcontext():
            self.fitted.rank, self.fitted.trials = choose_rank(val)
        self._kernel_check.forget_passes()
        self.dense_heads = heads_before if were_dense and self.fitted.rank else {}

    def _choose_thresholds(self, outcomes: Outcomes, context: ValContext) -> None:
        """Set the thresholds for abstaining, from how the calibrated model fared on val."""
        calibration = self.scorer.calibration
        # DELTA is the chance that a guarantee fails. Ranks that were compared on the same questions must share it.
        delta = DELTA / migrations.ranks_compared_on(self.fitted.rank_chosen_on, self.fitted.val)
        self.fitted.thresholds, self.fitted.risk = choose_thresholds(
            outcomes, calibration.selection_fraction, calibration.can_overfit, delta, context.overlapping_groups
        )

    def guarantee(self, risk: float, prior: str = "train") -> Guarantee:
        """Return the risk guarantee for an error rate of at most `risk` among the questions that are answered.

        Raises:
            InputError: If `prior` asks for prior correction, or if the run has no tested thresholds.
        """
        if prior != "train":
            raise InputError(
                f"--risk cannot go with --prior {prior}: the thresholds were tested on uncorrected answers. "
                "For a guarantee under another prior, give labelled questions from it to `python -m fastvqa.calibrate`"
            )
        if self.fitted.risk is None:
            raise InputError(
                "this run has no tested thresholds of risk. "
                "`python -m fastvqa.calibrate RUN --out NEW_RUN` tests them, without training"
            )
        return self.fitted.risk.guarantee(risk)

    def check_abstention(self, risk: float | None, min_confidence: float | None, prior: str = "train") -> None:
        """Raise `InputError` if the model cannot abstain as asked. `predict` checks too, but only after other work."""
        if risk is not None and min_confidence is not None:
            raise InputError("give either --risk or --min-confidence: the guarantee holds only at its own threshold")
        if risk is not None:
            self.guarantee(risk, prior)
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise InputError(f"--min-confidence must be a fraction from 0 to 1, such as 0.8, and not {min_confidence}")

    def predict(
        self,
        questions: Questions,
        store: FeatureStore | None,
        *,
        prior: str = "train",
        top: int = 1,
        risk: float | None = None,
        min_confidence: float | None = None,
    ) -> Predictions:
        """Answer the questions. With several processes, all must make this call, and they divide the work.

        Args:
            questions: The questions, which need no labels.
            store: Their images.
            prior: The distribution of answers to assume: "train", "uniform", or "estimate" for that of `questions`.
            top: How many of the best answers to give for each question.
            risk: The error rate to guarantee, by abstaining.
            min_confidence: In the place of `risk`, the confidence below which to abstain.
        """
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        self.check_abstention(risk, min_confidence, prior)
        guarantee = None if risk is None else self.guarantee(risk, prior)
        questions = self.respelled(questions)
        collator = collator_for(self.model, self.vocabulary, questions, store)
        is_known = has_known_word(self.model, self.vocabulary, questions)
        choices = self.vocabulary.choices(questions).to(self.model.device)
        detector = self.scorer.familiarity
        measure = distances_from_training(detector, self.model, self.vocabulary, questions)

        with self.checked_kernels(questions, store):
            shift_by_type = prior_shift(self.scorer, prior, collator)

            def score(batch: EncodedBatch) -> list[Tensor]:
                question_types = batch.inputs.group
                measures = measure(batch)
                scores = self.scorer(
                    batch.features,
                    has_known_word=is_known[batch.rows],
                    distances=measures.distances,
                    choices=choices[batch.rows],
                    prior_shift=None if shift_by_type is None else shift_by_type[question_types],
                    top=top,
                )
                return [measures.premise_images, *scores]

            premise_images, *results = map_batches(self.model, collator, score)

        scores = Scores(*results)
        nan_rows = (scores.confidence + scores.uncalibrated_confidence).isnan().nonzero()
        if len(nan_rows):
            raise InputError(f"the model's output for question {questions[int(nan_rows[0])].id} is not finite")
        doubts = None
        if detector:
            doubts = Doubts(detector, questions, premise_images, self.model.backbone.sentence_vectors)
        return Predictions(self.vocabulary, questions, scores, guarantee, doubts, min_confidence)

    def _best_answers(self, questions: Questions, store: FeatureStore | None, prior: str) -> Column[str]:
        """Return the answers that `predict` gives, without the work of their confidences."""
        questions = self.respelled(questions)
        collator = collator_for(self.model, self.vocabulary, questions, store)
        choices = self.vocabulary.choices(questions).to(self.model.device)
        with self.checked_kernels(questions, store):
            shift_by_type = prior_shift(self.scorer, prior, collator)

            def best_answer(batch: EncodedBatch) -> list[Tensor]:
                shift = None if shift_by_type is None else shift_by_type[batch.inputs.group]
                rescaled = self.scorer.log_probabilities(batch.features)
                _, columns = fk.row_max(ranked_log_probabilities(rescaled, choices[batch.rows], shift))
                return [columns]

            (columns,) = map_batches(self.model, collator, best_answer)
        return self.vocabulary.answers_to(questions, columns)

    def distribution(self, questions: Questions, store: FeatureStore | None) -> Tensor:
        """Return the log-probabilities by which the model chooses its answers, computed in this process alone.

        They are [questions, C + K]: a column for each of the C answers of the vocabulary, then for each of K choices.
        """
        questions = self.respelled(questions)
        collator = collator_for(self.model, self.vocabulary, questions, store)
        with self.checked_kernels(questions, store):
            (log_p,) = map_batches(
                self.model, collator, lambda batch: [self.scorer.log_probabilities(batch.features)], shared=False
            )
        return restrict_to_choices(log_p, self.vocabulary.choices(questions))

    def label_chances(self, questions: Questions, store: FeatureStore | None) -> list[Floats]:
        """Return the two results of `suspicion.label_chances` for labelled questions."""
        questions = self.respelled(questions)
        collator = collator_for(self.model, self.vocabulary, questions, store)
        target = self.vocabulary.targets(questions)[0].to(self.model.device)
        choices = self.vocabulary.choices(questions).to(self.model.device)
        answer_counts = self.model.counts.sum(0)

        def chances(batch: EncodedBatch) -> list[Tensor]:
            log_p = self.scorer.log_probabilities(batch.features)
            return label_chances(log_p, target[batch.rows], choices[batch.rows], answer_counts)

        with self.checked_kernels(questions, store):
            return [result.numpy() for result in map_batches(self.model, collator, chances)]

    def outcomes(self, questions: Questions, store: FeatureStore | None, prior: str = "train") -> Outcomes:
        """Answer labelled questions, and score the answers.

        Each is also asked about another question's image, to show how much the model relies on what it sees.
        """
        outcomes = self.predict(questions, store, prior=prior).outcomes(questions)
        swapped = with_swapped_images(questions) if store else None
        swapped_score = None
        if swapped:
            answers = self._best_answers(swapped, store, prior)
            swapped_score = Outcomes.of(questions, answers, None).score
        is_rare = self.vocabulary.have_rare_answers(questions, self.model.counts.cpu())
        return replace(outcomes, shuffled_score=swapped_score, is_rare=is_rare)
