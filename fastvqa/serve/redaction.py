"""Removes from a run what an export must not hold, since it could identify somebody in the training data.

That is a retrieval head with a row for each training image, and rare words: those that only a few groups of training
questions used, where a group is, for example, one patient. Today's runs hold neither, and pass through unchanged. A run
of an earlier release is rebuilt without them, which needs its training data, and is then calibrated again.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.rare_tokens import trained_token_tables
from fastvqa.ingest.prepared import open_data
from fastvqa.methods.model import VQAModel
from fastvqa.reliability.retrieval import ExactRetrievalHead
from fastvqa.runs.config import DataSource, RunConfig
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.settings import GENERAL
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json
from fastvqa.utils.weights import named_tensors

_OR_KEEP_WORDS = "or give --keep-rare-words if every word of its training questions may be shared"


def redacted_model(
    folder: RunFolder, data: Path | None, keep_rare_words: bool, scratch: Path
) -> tuple[TrainedModel, dict[str, Any]]:
    """Load a run, and return the model and the metrics that its export may hold.

    Args:
        folder: A finished run, which is left as it is.
        data: Its training data, if that has moved.
        keep_rare_words: Whether the user allows the rare words to stay.
        scratch: A folder for temporary files.
    """
    trained = TrainedModel.load(folder, torch.device("cpu"))
    metrics = read_json(folder.metrics)
    has_training_rows = isinstance(trained.model.memory, ExactRetrievalHead)
    must_drop_words = trained.config.has_unchecked_words and not keep_rare_words
    if must_drop_words:
        if trained_token_tables(trained.model):
            raise InputError(
                f"the table of tokens in {folder.path} shows which rare words it saw; train again, {_OR_KEEP_WORDS}"
            )
        _set_min_word_groups(trained, _min_word_groups(trained.config))
    elif trained.config.has_unchecked_words:
        _set_min_word_groups(trained, 1)
    if has_training_rows or must_drop_words:
        on_training_data = _open_training_data(trained, data, has_training_rows)
        without_words = _without_rare_words(on_training_data) if must_drop_words else None
        if without_words:
            trained = without_words
        if without_words or has_training_rows:
            metrics = _refit(Evaluator(trained, on_training_data.data), folder, scratch)
    return trained, _without_rare_types(metrics, trained.vocabulary)


def _min_word_groups(config: RunConfig) -> int:
    """Return how many groups must have used a word: the run's own limit or, if it had none, today's default."""
    if config.settings.min_word_groups > 1:
        return int(config.settings.min_word_groups)
    return int(GENERAL["min_word_groups"].default)


def _set_min_word_groups(trained: TrainedModel, min_groups: int) -> None:
    """Record in `trained` the limit that its export keeps."""
    settings = trained.config.settings.replace(min_word_groups=min_groups)
    trained.config = replace(trained.config, settings=settings, has_unchecked_words=False)
    trained.model.settings = settings


def _open_training_data(trained: TrainedModel, new_place: Path | None, has_training_rows: bool) -> Evaluator:
    """Pair the model with the data on which it was trained, or refuse the export and say what to do."""
    source = trained.config.data
    if new_place:
        data = open_data(new_place)
        if data.fingerprint != source.fingerprint:
            raise InputError(f"--data {new_place} is not the data on which the run was trained, which is {source.name}")
        return Evaluator(trained, data)
    try:
        return Evaluator(trained, source.open())
    except InputError as error:
        if has_training_rows:
            fault = "has a row for each training image"
            alternative = "or train again"
        else:
            fault = "may know words that only one patient's questions had"
            alternative = _OR_KEEP_WORDS
        raise InputError(
            f"this run {fault}, and taking that out needs its training data, which is no longer at {source.path}. "
            f"Give its new place with --data, {alternative}"
        ) from error


def _without_rare_words(on_training_data: Evaluator) -> TrainedModel | None:
    """Return the model without its rare words and question types, or None if nothing in it is rare."""
    trained = on_training_data.trained
    settings = trained.config.settings
    old = trained.vocabulary
    train = on_training_data.data.grouping.apply(on_training_data.split("train"))
    common = Vocabulary.build(train, old.openings, settings.min_answer_count, settings.min_word_groups)
    common_words = set(common.words)
    kept_rows = [row for row, word in enumerate(old.words) if word in common_words]
    new = replace(
        old,
        words=[old.words[row] for row in kept_rows],
        # A rare type keeps its row, which the model's tables need, and loses its name.
        types=[name if name in common.types else f"rare type {row}" for row, name in enumerate(old.types)],
        openings=[opening for opening in old.openings if opening in common.openings],
    )
    detector = trained.scorer.familiarity
    if new == old and not (detector and detector.may_hold_rare_text(train, settings.min_word_groups)):
        return None
    return TrainedModel(trained.config, new, _model_for_words(trained, new.words, kept_rows), trained.fitted)


@torch.no_grad()
def _model_for_words(trained: TrainedModel, words: list[str], kept_rows: list[int]) -> VQAModel:
    """Return a copy of the network that knows only `words`, which are the `kept_rows` of its vocabulary."""
    old = trained.model
    with torch.random.fork_rng(devices=[]):
        spec = replace(old.backbone.spec, settings=old.settings, words=words)
        new = VQAModel(spec, old.counts, trained.config.shares_frozen)
    new.install(old.heads())
    new.memory = old.memory
    dropped_words = sorted(set(range(len(trained.vocabulary.words))) - set(kept_rows))
    dropped_indices = [old.backbone.first_word_row + row for row in dropped_words]  # special tokens come first
    new_tensors = named_tensors(new)
    for name, tensor in named_tensors(old).items():
        target = new_tensors[name]
        target.copy_(_drop_words(tensor, target.shape, dropped_indices))
    return new.eval()


def _drop_words(tensor: Tensor, shape: torch.Size, dropped_indices: list[int]) -> Tensor:
    """Drop these indices from each axis that is too long for `shape`. Only an axis of words can be."""
    for axis, size in enumerate(shape):
        if tensor.shape[axis] != size:
            is_kept = torch.ones(tensor.shape[axis], dtype=torch.bool)
            is_kept[dropped_indices] = False
            tensor = tensor.index_select(axis, is_kept.nonzero()[:, 0])
    return tensor


def _refit(on_training_data: Evaluator, folder: RunFolder, scratch: Path) -> dict[str, Any]:
    """Fit again, in place, all that a run fits after training, and return the model's new metrics.

    That is the out-of-distribution check, the retrieval head, the calibration and the risk thresholds.
    """
    trained = on_training_data.trained
    config = trained.config
    on_calibration_data = _open_calibration_data(on_training_data)
    log("the run holds more of its training data than an export may; taking that out, and testing its thresholds again")
    trained.config = replace(config, calibration_data=DataSource.of(on_calibration_data.data))
    old_head = trained.model.memory
    trained.model.memory = None
    on_training_data.fit_ood_detector()
    if old_head:
        on_training_data.fit_retrieval_head()
        new_head = trained.model.memory
        if new_head:
            new_head.weight.copy_(old_head.weight)  # it keeps that weight unless val shows that it loses
    fingerprints = training_fingerprints(folder, on_calibration_data.data)
    fingerprints = on_calibration_data.fit(config.calibration_split, fingerprints, scratch=scratch)
    return on_calibration_data.metrics(on_calibration_data.outcomes(), fingerprints)


def _open_calibration_data(on_training_data: Evaluator) -> Evaluator:
    """Pair the model with the data on which it was last calibrated, which is usually its training data."""
    config = on_training_data.trained.config
    if config.calibration_data.fingerprint == config.data.fingerprint:
        return on_training_data
    try:
        return Evaluator(on_training_data.trained)
    except InputError as error:
        raise InputError(
            f"exporting this run tests its thresholds again, and its calibration data is no longer at "
            f"{config.calibration_data.path}. Run `python -m fastvqa.calibrate RUN --data DATA --out NEW_RUN`, "
            "and export that"
        ) from error


def _without_rare_types(metrics: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """Remove from `metrics` the question types that the vocabulary lacks, since a type may be a question's wording."""
    types = set(vocabulary.types)
    for split in metrics["splits"].values():
        for key in split.keys() & {"by_question_type", "questions_by_question_type"}:
            split[key] = {name: value for name, value in split[key].items() if name in types}
    return metrics
