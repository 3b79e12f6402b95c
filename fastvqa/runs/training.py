"""Takes a run from its config to its metrics: builds the model, trains it, calibrates it on val, and scores it.

With several processes, all of them train, and the first alone calibrates and writes files.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.collator import Collator
from fastvqa.data.dataset import VQADataset
from fastvqa.data.folds import SMALL_VAL_GROUPS
from fastvqa.data.questions import Questions
from fastvqa.data.sampling import sample_groups
from fastvqa.engine.batches import step_memory_bound
from fastvqa.engine.best_epoch import BestEpoch
from fastvqa.engine.checkpoint import Checkpointer
from fastvqa.engine.logs import tensorboard
from fastvqa.engine.rare_tokens import freeze_rare_tokens
from fastvqa.engine.trainer import Trainer
from fastvqa.reliability.leakage.check import LeakageCheck
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.multiple_choice import restrict_to_choices
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs import migrations
from fastvqa.runs.config import RunConfig
from fastvqa.runs.cross_validation import cross_validate
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.finishing import finish_run
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.inference import EncodedBatch, collator_for, map_batches
from fastvqa.runs.initial_model import model_to_resume, new_model
from fastvqa.runs.model_file import FitResults
from fastvqa.runs.out_of_fold import OutOfFold
from fastvqa.runs.readout_fit import fit_readouts
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.console import log, warn
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.errors import InputError

_MAX_VAL_PER_EPOCH = 5000  # val questions that are scored after each epoch


class Execution(NamedTuple):
    """The options that do not define a run, and so may differ each time that it is resumed."""

    device: torch.device
    compiled: bool | None = None  # whether to use `torch.compile`; None leaves that to the engine
    save_every: float = 300  # seconds between checkpoints within an epoch


def complete_run(folder: RunFolder, config: RunConfig, data: VQADataset, execution: Execution) -> None:
    """Train and calibrate the model unless `folder` already has it, from a checkpoint if it has one. Then score it."""
    with ExitStack() as rest_of_run:
        if not folder.model.exists():
            if folder.metrics.exists() and not folder.checkpoint.exists():
                raise InputError(
                    f"{folder.model} is missing, and there is no {folder.checkpoint.name} to rebuild it from"
                )
            if config.settings.folds:
                cross_validate(folder, config, data, partial(_fold_model, execution=execution))
            training = _Training(folder, config, data, execution)
            training.log_data_summary()
            training.run(rest_of_run)
        finish_run(folder, data, execution.device)


@contextmanager
def _fold_model(folder: RunFolder, config: RunConfig, data: VQADataset, execution: Execution) -> Iterator[TrainedModel]:
    """Train and calibrate a fold's model as `complete_run` would, and yield it in the place of scoring it."""
    with ExitStack() as rest_of_run:
        if not folder.model.exists():
            _Training(folder, config, data, execution).run(rest_of_run)
        yield TrainedModel.load(folder, execution.device)


class _Training:
    """Takes a folder from nothing, or from its checkpoint, to its saved model."""

    def __init__(self, folder: RunFolder, config: RunConfig, data: VQADataset, execution: Execution) -> None:
        self.folder = folder
        self.data = data
        self.execution = execution
        self.settings = config.settings
        self.is_resumed = folder.checkpoint.exists()
        self.train, self.val = config.train_and_val(data)

        build = model_to_resume if self.is_resumed else new_model
        initial = build(folder, config, data, self.train)
        self.config = initial.config
        self.vocabulary = initial.vocabulary
        self.model = initial.model.to(execution.device)

        # The leakage check comes before training, so that a val that overlaps train wholly is refused at once.
        holds_all_training_data = not self.settings.init_from
        check = LeakageCheck(data, data.store, initial.fingerprints, holds_all_training_data)
        self.checked_val = run_on_rank0(lambda: check.for_calibration(self.val))
        self.fingerprints = run_on_rank0(lambda: check.fingerprints_after(self.checked_val))

    def run(self, rest_of_run: ExitStack) -> None:
        """Train, calibrate and save. A context that must last until the model is scored goes on `rest_of_run`."""
        results = self._train(rest_of_run)
        run_on_rank0(lambda: self._calibrate_and_save(results))

    def log_data_summary(self) -> None:
        """Say how much data there is, and warn of whatever limits it."""
        held_out = "" if len(self.train) == self.data.sizes["train"] else ", held out by group"
        log(
            f"{self.data.name} has {len(self.train):,} training questions, with {len(self.vocabulary.answers):,} "
            f"different answers, and {len(self.val):,} questions for validation (val){held_out}"
        )
        val_notes = self.checked_val.notes(fits_confidence=not self.settings.folds)
        for note in [*val_notes, *self.data.grouping.notes()]:
            warn(note)
        group_count = self.checked_val.independent_count
        if group_count < SMALL_VAL_GROUPS and not self.settings.folds:
            warn(
                f"Val's {group_count} independent images give only a rough accuracy. `--folds 5` measures it on all "
                "the labels, and lists those that look wrong."
            )
        max_words = self.settings.max_words
        truncated = self.train.count_longer_than(max_words)
        if truncated:
            warn(
                f"{truncated:,} of {len(self.train):,} training questions have more than {max_words} words, "
                "and are truncated; --max-words keeps more"
            )

    def _collator(self, questions: Questions, dtype: torch.dtype) -> Collator:
        """Return a collator that keeps the questions' images in memory, if that leaves room for a training step."""
        store = self.data.store
        reserve = step_memory_bound(self.model, store)
        return collator_for(self.model, self.vocabulary, questions, store, kept_as=dtype, reserve=reserve)

    def _train(self, rest_of_run: ExitStack) -> FitResults:
        """Bring the model to its final weights."""
        freeze_rare_tokens(self.model, self.train, self.settings.min_word_groups)
        trainer = Trainer(self.model, partial(self._collator, self.train), self.execution.compiled)
        rest_of_run.enter_context(trainer.backend_context())  # kernels that failed the check must not evaluate either
        with closing(trainer):
            summary = self._run_epochs(trainer)
        return FitResults(summary, trainer.progress.history)

    def _run_epochs(self, trainer: Trainer) -> dict[str, Any]:
        """Run the remaining epochs with checkpoints and a TensorBoard log, and return the trainer's summary."""
        folder = self.folder
        val_collator = self._collator(self._val_for_epochs(), torch.float32)
        with Checkpointer(folder.checkpoint, trainer.step) as checkpointer:
            if self.is_resumed:
                trainer.progress = checkpointer.load(migrations.upgrade_optimiser_state)
                log(f"resuming at step {trainer.progress.step:,} of {trainer.step.optimiser.steps:,}")
            run_on_rank0(self._start_folder)
            with tensorboard(folder.tensorboard, trainer.progress.history) as log_epoch:
                return trainer.run(
                    val_accuracy=lambda: float(self._scores(val_collator).mean()),
                    best_epoch=BestEpoch(self.model, folder.best, len(val_collator.questions)),
                    checkpointer=checkpointer,
                    save_every=self.execution.save_every,
                    log_epoch=log_epoch,
                )

    def _val_for_epochs(self) -> Questions:
        """Return the sample of val that is scored after each epoch."""
        val = migrations.val_for_epochs(self.config, self.val, self.checked_val.questions)
        if self.settings.keep == "best":
            # Only val's selection split may choose an epoch, since the rest must stay untouched to test the risk.
            val = val[selection_mask(val)]
        return sample_groups(val, _MAX_VAL_PER_EPOCH)

    def _start_folder(self) -> None:
        """Write all that resuming will need besides a checkpoint."""
        if not self.is_resumed:
            self.folder.best.unlink(missing_ok=True)  # left by an attempt that stopped before its first checkpoint
        self.folder.start(self.config, self.vocabulary, self.fingerprints)
        if self.settings.init_from:  # so that resuming does not need the source run
            self.model.backbone.save(self.folder.backbone)

    def _scores(self, collator: Collator, shared: bool = True) -> np.ndarray:
        """Return the uncalibrated model's score on each of the collator's questions. `map_batches` takes `shared`."""
        questions = collator.questions
        choices = self.vocabulary.choices(questions).to(self.model.device)

        def best_answer(batch: EncodedBatch) -> list[Tensor]:
            log_p = self.model.log_probabilities(batch.features)
            _, columns = fk.row_max(restrict_to_choices(log_p, choices[batch.rows]))
            return [columns]

        (columns,) = map_batches(self.model, collator, best_answer, shared=shared)
        answers = self.vocabulary.answers_to(questions, columns)
        return Outcomes.of(questions, answers, None).score

    def _fit_readouts(self) -> None:
        """Fit the read-outs of any text encoder, in this process alone. Only val's selection split has a say."""

        def score(questions: Questions) -> np.ndarray:
            return self._scores(collator_for(self.model, self.vocabulary, questions, self.data.store), shared=False)

        val = self.checked_val.questions
        fit_readouts(self.model, self.train, sample_groups(val[selection_mask(val)], _MAX_VAL_PER_EPOCH), score)

    def _calibrate_and_save(self, results: FitResults) -> None:
        self._fit_readouts()
        trained = TrainedModel(self.config, self.vocabulary, self.model, results)
        evaluator = Evaluator(trained, self.data)
        evaluator.fit_ood_detector()
        evaluator.fit_retrieval_head()
        out_of_fold = OutOfFold(self.folder, self.data, self.settings.folds) if self.settings.folds else None
        evaluator.fit(
            "val",
            self.fingerprints,
            factorise=self.settings.factorise,
            scratch=self.folder.path,
            out_of_fold=out_of_fold,
        )
        trained.save(self.folder)
