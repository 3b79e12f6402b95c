"""Takes from a run what an export may not hold: rows of training examples, and the words of a few groups.

A new run has neither, and is exported as it is. An earlier one is converted, and its thresholds are tested again.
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

_OR_KEEP = "or give --keep-rare-words if every word of its training questions may be shared"


def shareable(
    folder: RunFolder, data: Path | None, keep_rare_words: bool, scratch: Path
) -> tuple[TrainedModel, dict[str, Any]]:
    """Returns the model and the figures to export. `data` is the run's training data, if that has moved."""
    trained = TrainedModel.load(folder, torch.device("cpu"))
    metrics = read_json(folder.metrics)
    has_rows = isinstance(trained.model.memory, ExactRetrievalHead)
    checks_words = trained.config.has_unchecked_words and not keep_rare_words
    if trained.config.has_unchecked_words:
        _set_min_groups(trained, _min_groups(trained.config) if checks_words else 1)
    if checks_words and trained_token_tables(trained.model):
        raise InputError(f"the table of tokens in {folder.path} shows which rare words it saw; train again, {_OR_KEEP}")
    if has_rows or checks_words:
        run = _with_training_data(trained, data, has_rows)
        narrowed = _without_rare_words(run) if checks_words else None
        if has_rows or narrowed:
            trained = narrowed or trained
            metrics = _refit(Evaluator(trained, run.data), folder, scratch)
    return trained, _without_rare_types(metrics, trained.vocabulary)


def _min_groups(record: RunConfig) -> int:
    """Returns the run's own limit or, for a run from before there was one, the default."""
    own = record.settings.min_word_groups
    return int(own if own > 1 else GENERAL["min_word_groups"].default)


def _set_min_groups(trained: TrainedModel, min_groups: int) -> None:
    settings = trained.config.settings.replace(min_word_groups=min_groups)
    trained.config = replace(trained.config, settings=settings, has_unchecked_words=False)
    trained.model.settings = settings


def _with_training_data(trained: TrainedModel, place: Path | None, has_rows: bool) -> Evaluator:
    """Opens the data on which it was trained, or refuses the export with the cure."""
    source = trained.config.data
    if place:
        data = open_data(place)
        if data.fingerprint != source.fingerprint:
            raise InputError(f"--data {place} is not the data on which the run was trained, which is {source.name}")
        return Evaluator(trained, data)
    try:
        return Evaluator(trained, source.open())
    except InputError as error:
        fault = (
            "has a row for each training image" if has_rows else "may know words that only one patient's questions had"
        )
        cure = "or train again" if has_rows else _OR_KEEP
        raise InputError(
            f"this run {fault}, and taking that out needs its training data, which is no longer at {source.path}. "
            f"Give its new place with --data, {cure}"
        ) from error


def _without_rare_words(run: Evaluator) -> TrainedModel | None:
    """Returns the model with only what enough groups of its training data used, or None if it has nothing else."""
    trained = run.trained
    settings = trained.config.settings
    vocabulary = trained.vocabulary
    train = run.data.grouping.apply(run.split("train"))
    common = Vocabulary.build(train, vocabulary.openings, settings.min_answer_count, settings.min_word_groups)
    words = set(common.words)
    rows = [row for row, word in enumerate(vocabulary.words) if word in words]
    narrowed = replace(
        vocabulary,
        words=[vocabulary.words[row] for row in rows],
        types=[name if name in common.types else f"rare type {row}" for row, name in enumerate(vocabulary.types)],
        openings=[opening for opening in vocabulary.openings if opening in common.openings],
    )
    familiarity = trained.scorer.familiarity
    if narrowed == vocabulary and not (familiarity and familiarity.has_rare_phrases(train, settings.min_word_groups)):
        return None
    return TrainedModel(trained.config, narrowed, _with_words(trained, narrowed.words, rows), trained.fitted)


@torch.no_grad()
def _with_words(trained: TrainedModel, words: list[str], rows: list[int]) -> VQAModel:
    """Returns the model built anew for `words`, which are these `rows` of its vocabulary."""
    old = trained.model
    with torch.random.fork_rng(devices=[]):
        spec = replace(old.backbone.spec, settings=old.settings, words=words)
        model = VQAModel(spec, old.counts, trained.config.shares_frozen)
    model.install(old.heads())
    model.memory = old.memory
    first = old.backbone.first_word_row
    dropped = sorted(set(range(len(trained.vocabulary.words))) - set(rows))
    targets = named_tensors(model)
    for name, tensor in named_tensors(old).items():
        targets[name].copy_(_without_rows(tensor, targets[name].shape, [first + row for row in dropped]))
    return model.eval()


def _without_rows(tensor: Tensor, shape: torch.Size, dropped: list[int]) -> Tensor:
    """Drops these places from each axis that is too long for `shape`, which only an axis of words can be."""
    for axis, size in enumerate(shape):
        if tensor.shape[axis] != size:
            is_kept = torch.ones(tensor.shape[axis], dtype=torch.bool)
            is_kept[dropped] = False
            tensor = tensor.index_select(axis, is_kept.nonzero()[:, 0])
    return tensor


def _refit(training: Evaluator, folder: RunFolder, scratch: Path) -> dict[str, Any]:
    """Fits again all that follows training, and returns the new figures."""
    trained = training.trained
    record = trained.config
    is_one_data = record.calibration_data.fingerprint == record.data.fingerprint
    try:
        calibration = training if is_one_data else Evaluator(trained)
    except InputError as error:
        raise InputError(
            f"exporting this run tests its thresholds again, and its calibration data is no longer at "
            f"{record.calibration_data.path}. Run `python -m fastvqa.calibrate RUN --data DATA --out NEW_RUN`, "
            "and export that"
        ) from error
    log("the run holds more of its training data than an export may; taking that out, and testing its thresholds again")
    trained.config = replace(record, calibration_data=DataSource.of(calibration.data))
    earlier = trained.model.memory
    trained.model.memory = None
    training.fit_ood_detector()
    if earlier:
        training.fit_retrieval_head()
    if earlier and (memory := trained.model.memory):
        memory.weight.copy_(earlier.weight)  # which then stays unless val shows that it loses
    seen = calibration.fit(record.calibration_split, training_fingerprints(folder, calibration.data), scratch=scratch)
    return calibration.metrics(calibration.outcomes(), seen)


def _without_rare_types(metrics: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """Returns the figures with no type of question but the vocabulary's, since a type may be a wording."""
    types = set(vocabulary.types)
    for split in metrics["splits"].values():
        for key in split.keys() & {"by_question_type", "questions_by_question_type"}:
            split[key] = {name: value for name, value in split[key].items() if name in types}
    return metrics
