"""`--folds`: trains a model for each fold, and keeps its answers to the questions that it never saw.

A fold is trained and calibrated as any run is, with the run's settings, in RUN/folds/NAME. So it is resumed as any run
is. Once its answers are in RUN/folds/NAME.json, its model is deleted. `out_of_fold` reads those files.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from fastvqa.data.columns import Mask
from fastvqa.data.dataset import VQADataset
from fastvqa.data.folds import Fold, data_for_fold, labelled_questions, plan_folds
from fastvqa.data.questions import Questions
from fastvqa.reliability.leakage.check import LeakageCheck
from fastvqa.runs.config import DataSource, RunConfig
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.out_of_fold import answer_fold, answers_path
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.console import log, warn
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, remove, write_json

# Takes a folder from nothing, or from its checkpoint, to a calibrated model, which may answer within the context.
Train = Callable[[RunFolder, RunConfig, VQADataset], AbstractContextManager[TrainedModel]]


def cross_validate(folder: RunFolder, config: RunConfig, data: VQADataset, train: Train) -> None:
    """Train each fold whose answers `folder` does not have yet, and then those of the learning curve.

    Raises:
        InputError: If there are fewer groups than folds, or a fold cannot be trained.
    """
    config.train_and_val(data)  # what is wrong with the data as a whole must not be blamed on a fold
    if not run_on_rank0(lambda: _start(folder, config)):
        return
    questions = labelled_questions(data)
    may_ask = run_on_rank0(lambda: _new_to_source(folder, config, data, questions))
    count = config.settings.folds
    *curve, folds = plan_folds(questions, count).values()
    group_count = len(questions[may_ask].group_names.distinct())
    if group_count < count:
        new = " that --init-from has not trained on" if config.settings.init_from else ""
        raise InputError(f"--folds {count} is too many for the {group_count:,} groups of related images{new}")

    def complete(fold: Fold) -> None:
        _complete_fold(folder, config, data, fold._replace(asked=fold.asked & may_ask), train)

    for fold in folds:
        try:
            complete(fold)
        except InputError as error:
            raise InputError(f"{fold.name} of --folds {count} cannot be trained: {error}") from error
    for point in curve:
        try:
            for fold in point:
                complete(fold)
        except InputError as error:  # a quarter of a small data set may have too few words or answers
            warn(f"the learning curve lacks a point, since {fold.name} cannot be trained: {error}")
    run_on_rank0(lambda: _finish(folder, config))
    log("the run itself, on all the labels")


def _start(folder: RunFolder, config: RunConfig) -> bool:
    """Make the folder a stopped run, without any folds of fewer epochs. Return whether there are folds left to do."""
    epochs = config.settings.epochs
    if folder.folds_state.exists():
        state = read_json(folder.folds_state)
        if state["epochs"] != epochs:
            remove(folder.folds)
        elif state["is_finished"]:
            return False
    folder.write_config(config)
    folder.folds.mkdir(exist_ok=True)
    write_json(folder.folds_state, {"epochs": epochs, "is_finished": False})
    return True


def _finish(folder: RunFolder, config: RunConfig) -> None:
    """Delete any model that a stop or a failure left behind, and mark the folds as finished."""
    remove(*(path for path in folder.folds.iterdir() if path.is_dir()))
    write_json(folder.folds_state, {"epochs": config.settings.epochs, "is_finished": True})


def _new_to_source(folder: RunFolder, config: RunConfig, data: VQADataset, questions: Questions) -> Mask:
    """Return which questions the run of `--init-from` was not trained on. No fold can hold the others out."""
    settings = config.settings
    fingerprints = None
    if settings.init_from:
        fingerprints = training_fingerprints(folder.source(settings.init_from, settings.seed), data)
    if fingerprints is None:
        return np.ones(len(questions), bool)
    store = data.store if config.encoder else None
    overlaps = LeakageCheck(data, store, fingerprints, holds_all_training_data=False).overlaps(questions)
    if overlaps.any():
        warn(f"cross-validation does not ask the {overlaps.sum():,} questions that overlap what --init-from trained on")
    return ~overlaps


def _complete_fold(folder: RunFolder, config: RunConfig, data: VQADataset, fold: Fold, train: Train) -> None:
    """Train one fold unless its answers are stored, and store them."""
    path = answers_path(folder, fold)
    if run_on_rank0(path.exists):
        return
    if not fold.asked.any():  # --init-from was trained on all of its groups
        run_on_rank0(lambda: write_json(path, {}))
        return
    log(f"{fold.name}: {fold.given.sum():,} labelled questions, and {fold.asked.sum():,} others to answer")
    fold_data = data_for_fold(data, fold)
    fold_folder = RunFolder(folder.folds / fold.name, folder.trusted)
    run_on_rank0(lambda: fold_folder.path.mkdir(exist_ok=True))
    if fold_folder.has_progress:
        fold_config = fold_folder.read_config()
    else:
        source = DataSource.of(fold_data)
        fold_config = replace(config.with_choices({"folds": 0}), data=source, calibration_data=source)
    with train(fold_folder, fold_config, fold_data) as trained:
        answers = answer_fold(trained, data, fold)
    run_on_rank0(lambda: write_json(path, answers))
    run_on_rank0(lambda: remove(fold_folder.path))
