"""A training run from start to finish: build, check, train, fit on val, score, report."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastvqa.data.collator import Collator
from fastvqa.data.dataset import SplitRule, VQADataset
from fastvqa.data.question import Question, count_truncated
from fastvqa.data.sampling import sample_groups
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.batches import step_memory_bound
from fastvqa.engine.best_epoch import BestEpoch
from fastvqa.engine.checkpoint import Checkpointer
from fastvqa.engine.logs import tensorboard
from fastvqa.engine.rare_tokens import freeze_rare_tokens
from fastvqa.engine.trainer import Trainer
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec
from fastvqa.models.words import load_word_vectors
from fastvqa.reliability.leakage.check import LeakageCheck
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.multiple_choice import restrict_to_choices
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs.config import RunConfig
from fastvqa.runs.evaluator import Evaluator, check_boxes
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.finishing import finish_run
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.inference import collator_for, map_batches
from fastvqa.runs.migrations import upgrade_optimiser_state
from fastvqa.runs.trained import FitResults, TrainedModel
from fastvqa.runs.warm_start import WarmStart
from fastvqa.utils.console import log
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.errors import InputError

_WATCHED = 5000  # val questions behind the accuracy curve


class Execution(NamedTuple):
    """What may differ each time that a run is resumed."""

    device: torch.device
    compiled: bool | None = None
    save_every: float = 300


def complete_run(folder: RunFolder, record: RunConfig, data: VQADataset, execution: Execution) -> None:
    """Does whatever `folder` still lacks."""
    with ExitStack() as rest_of_run:
        if not folder.model.exists():
            if folder.metrics.exists() and not folder.checkpoint.exists():
                raise InputError(
                    f"{folder.model} is missing, and there is no {folder.checkpoint.name} to rebuild it from"
                )
            _Training(folder, record, data, execution).run(rest_of_run)
        finish_run(folder, data, execution.device)


class _Training:
    """Takes a folder from nothing, or from its checkpoint, to its saved model."""

    seen: TrainingFingerprints | None

    def __init__(self, folder: RunFolder, record: RunConfig, data: VQADataset, execution: Execution) -> None:
        self.folder, self.record, self.data, self.execution = folder, record, data, execution
        self.settings, self.is_resumed = record.settings, folder.checkpoint.exists()
        self.train, self.val = record.train_and_val(data)
        self.vocabulary, self.model = self._stored_model() if self.is_resumed else self._new_model()
        self.model.to(execution.device)
        screen = LeakageCheck(data, data.store, self.seen, holds_all_training_data=not self.settings.init_from)
        self.screened = run_on_rank0(lambda: screen.for_calibration(self.val))  # refuses a val that was all trained on
        self.seen = run_on_rank0(lambda: screen.fingerprints_after(self.screened))

    def _build(self, vocabulary: Vocabulary, saved: Path | None) -> VQAModel:
        spec = Spec(self.settings, vocabulary.words, self.record.region_width, saved)
        return VQAModel(spec, vocabulary.counts(self.train), self.record.shares_frozen)

    def _stored_model(self) -> tuple[Vocabulary, VQAModel]:
        """Of the right shape for the checkpoint, and with the frozen weights that the checkpoint leaves out."""
        vocabulary = self.folder.read_vocabulary()
        model = self._build(vocabulary, self.folder.backbone if self.settings.init_from else None)
        if self.record.frozen_digest and self.record.frozen_digest != model.backbone.frozen_digest():
            name = getattr(self.settings, "weights", "") or self.settings.backbone
            raise InputError(f"{self.folder.path} cannot be resumed: the frozen weights of {name} have changed")
        self.seen = run_on_rank0(lambda: training_fingerprints(self.folder, self.data))
        return vocabulary, model

    def _new_model(self) -> tuple[Vocabulary, VQAModel]:
        settings, data = self.settings, self.data
        vocabulary = self._new_vocabulary()
        start = WarmStart(self.folder.source(settings.init_from, settings.seed), data) if settings.init_from else None
        self.seen = run_on_rank0(lambda: self._seen_after(start))
        if start:
            vocabulary, self.record = start.extend(vocabulary), start.descendant(self.record)
        model = self._build(vocabulary, start.folder.backbone if start else None)
        if getattr(settings, "word_vectors", "") and (not start or "word_vectors" in self.record.given):
            load_word_vectors(model, Path(settings.word_vectors), vocabulary.words)
        if start:
            start.copy_into(model)
        else:
            self.record = replace(self.record, frozen_digest=model.backbone.frozen_digest())
        if settings.rank > (full := max(min(head.weight.shape) for head in model.heads())):
            raise InputError(f"--rank {settings.rank} is above the last layer's full rank of {full}")
        if model.backbone.reads_boxes:
            check_boxes(settings.backbone, data)
        return vocabulary, model

    def _new_vocabulary(self) -> Vocabulary:
        """Builds it from the training questions. If those are too few, the error says what may have joined them."""
        settings = self.settings
        try:
            return Vocabulary.build(self.train, self.data.openings, settings.min_answer_count, settings.min_word_groups)
        except InputError as error:
            raise InputError(". ".join([str(error), *self.data.grouping.notes()])) from error

    def _seen_after(self, start: WarmStart | None) -> TrainingFingerprints:
        inherited = training_fingerprints(start.folder, self.data) if start else None
        if start and inherited is None:
            log(f"the training data of {start.folder.path} is gone, so nothing checks that val is new to its weights")
        return TrainingFingerprints.of(self.train, self.data, inherited)

    def run(self, rest_of_run: ExitStack) -> None:
        self._describe_data()
        results = self._train(rest_of_run)

        def fit_on_val() -> None:
            trained = TrainedModel(self.record, self.vocabulary, self.model, results)
            run = Evaluator(trained, self.data)
            run.fit_ood_detector()
            run.fit_retrieval_head()
            run.fit("val", self.seen, self.settings.factorise, scratch=self.folder.path)
            trained.save(self.folder)

        run_on_rank0(fit_on_val)

    def _describe_data(self) -> None:
        held = "" if len(self.train) == self.data.sizes["train"] else ", held out by cluster"
        most_words = self.settings.max_words
        log(
            f"{self.data.name} data: {len(self.train):,} training questions, {len(self.val):,} for val{held}, "
            f"{len(self.vocabulary.answers):,} answers"
        )
        for note in [*self.screened.notes(), *self.data.grouping.notes()]:
            log(note)
        if cut := count_truncated(self.train, most_words):
            log(
                f"{cut:,} of {len(self.train):,} training questions have more than {most_words} words, "
                "and are cut short; --max-words keeps more"
            )

    def _collator(self, questions: Sequence[Question], dtype: torch.dtype) -> Collator:
        store = self.data.store
        return collator_for(self.model, self.vocabulary, questions, store, dtype, step_memory_bound(self.model, store))

    def _train(self, rest_of_run: ExitStack) -> FitResults:
        freeze_rare_tokens(self.model, self.train, self.settings.min_word_groups)
        trainer = Trainer(self.model, partial(self._collator, self.train), self.execution.compiled)
        rest_of_run.enter_context(trainer.backend_context())  # kernels that failed the check must not evaluate either
        with closing(trainer):
            summary = self._epochs(trainer)
        return FitResults(summary, trainer.progress.history)

    def _epochs(self, trainer: Trainer) -> dict[str, Any]:
        """Run the remaining epochs with checkpoints and a TensorBoard log, and return the trainer's summary."""
        folder = self.folder
        val = self.val if self.record.split_rule == SplitRule.AS_STORED else self.screened.questions
        if self.settings.keep == "best":
            # Only the selection split may choose an epoch, since the rest of val tests the thresholds of risk.
            val = list(compress(val, selection_mask(val)))
        watched = self._collator(sample_groups(val, _WATCHED), torch.float32)
        with Checkpointer(folder.checkpoint, trainer.step) as checkpointer:
            if self.is_resumed:
                trainer.progress = checkpointer.load(upgrade_optimiser_state)
                log(f"resuming at step {trainer.progress.step:,} of {trainer.step.optimiser.steps:,}")
            run_on_rank0(self._start_folder)
            with tensorboard(folder.tensorboard, trainer.progress.history) as log_epoch:
                return trainer.run(
                    val_accuracy=lambda: self._accuracy(watched),
                    best_epoch=BestEpoch(self.model, folder.best, len(watched.questions)),
                    checkpointer=checkpointer,
                    save_every=self.execution.save_every,
                    log_epoch=log_epoch,
                )

    def _start_folder(self) -> None:
        if not self.is_resumed:
            self.folder.best.unlink(missing_ok=True)
        self.folder.start(self.record, self.vocabulary, self.seen)
        if self.settings.init_from:  # so that resuming does not need the source
            self.model.backbone.save(self.folder.backbone)

    def _accuracy(self, collator: Collator) -> float:
        model, choices = self.model, self.vocabulary.choices(collator.questions).to(self.model.device)
        (columns,) = map_batches(
            model,
            collator,
            lambda rows, _, x: [restrict_to_choices(model.log_probabilities(x), choices[rows]).argmax(1)],
        )
        answers = self.vocabulary.answers_to(collator.questions, columns)
        return float(Outcomes.of(collator.questions, answers, None).score.mean())
