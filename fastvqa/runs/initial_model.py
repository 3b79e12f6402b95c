"""Builds the model with which training starts: a new one, or one that is ready for a stopped run's checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastvqa.data.dataset import VQADataset
from fastvqa.data.questions import Questions
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec
from fastvqa.models.text_encoder import has_saved_text_encoder
from fastvqa.models.words import load_word_vectors
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.runs.compatibility import check_boxes
from fastvqa.runs.config import RunConfig
from fastvqa.runs.fingerprints import training_fingerprints, warn_of_unknown_source
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.warm_start import WarmStart
from fastvqa.settings import Settings
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.errors import InputError


class InitialModel(NamedTuple):
    """A model on the CPU, with all that its run folder stores before the first checkpoint."""

    model: VQAModel
    config: RunConfig  # with what was learnt in building the model, such as the hash of its frozen weights
    vocabulary: Vocabulary
    fingerprints: TrainingFingerprints | None  # hashes of all that it is trained on; None if those are lost


def model_to_resume(folder: RunFolder, config: RunConfig, data: VQADataset, train: Questions) -> InitialModel:
    """Build a model of the shapes of the checkpoint in `folder`, with the frozen weights that a checkpoint leaves out.

    Raises:
        InputError: If those pretrained weights have changed since the run began.
    """
    settings = config.settings
    vocabulary = folder.read_vocabulary()
    has_own_files = settings.init_from or has_saved_text_encoder(folder.backbone)
    model = _build(config, vocabulary, train, folder.backbone if has_own_files else None)
    if config.frozen_digest and config.frozen_digest != model.backbone.frozen_digest():
        name = getattr(settings, "weights", "") or settings.backbone
        raise InputError(f"{folder.path} cannot be resumed: the frozen weights of {name} have changed")
    fingerprints = run_on_rank0(lambda: training_fingerprints(folder, data))
    return InitialModel(model, config, vocabulary, fingerprints)


def new_model(folder: RunFolder, config: RunConfig, data: VQADataset, train: Questions) -> InitialModel:
    """Build the model of a new run in `folder`, which will train on the questions `train` of `data`."""
    settings = config.settings
    vocabulary = _new_vocabulary(settings, data, train)
    if settings.init_from:
        source = folder.source(settings.init_from, settings.seed)
        initial = _from_source(source, config, vocabulary, data, train)
    else:
        initial = _from_scratch(config, vocabulary, data, train)

    full_rank = max(min(head.weight.shape) for head in initial.model.heads())
    if settings.rank > full_rank:
        raise InputError(f"--rank {settings.rank} is above the last layer's full rank of {full_rank}")
    if initial.model.backbone.reads_boxes:
        check_boxes(settings.backbone, data)
    return initial


def _from_scratch(config: RunConfig, vocabulary: Vocabulary, data: VQADataset, train: Questions) -> InitialModel:
    """Build a model whose weights are random, apart from any pretrained ones that its settings name."""
    fingerprints = run_on_rank0(lambda: TrainingFingerprints.of(train, data))
    model = _build(config, vocabulary, train, None)
    _load_any_word_vectors(model, vocabulary)
    config = replace(config, frozen_digest=model.backbone.frozen_digest())
    return InitialModel(model, config, vocabulary, fingerprints)


def _from_source(
    source: RunFolder, config: RunConfig, vocabulary: Vocabulary, data: VQADataset, train: Questions
) -> InitialModel:
    """Build a model with the weights of the run that `--init-from` names, and with that run's words and answers too."""
    warm_start = WarmStart(source, data)

    def combined_fingerprints() -> TrainingFingerprints:
        inherited = training_fingerprints(source, data)
        if inherited is None:
            warn_of_unknown_source(source)
        return TrainingFingerprints.of(train, data, inherited)

    fingerprints = run_on_rank0(combined_fingerprints)
    vocabulary = warm_start.extend(vocabulary)
    config = warm_start.inherit_config(config)
    model = _build(config, vocabulary, train, warm_start.saved_backbone(config))
    if "word_vectors" in config.given:  # a file that only the source named may be gone
        _load_any_word_vectors(model, vocabulary)  # only new words keep them, as the source's weights come next
    warm_start.copy_into(model)
    return InitialModel(model, config, vocabulary, fingerprints)


def _new_vocabulary(settings: Settings, data: VQADataset, train: Questions) -> Vocabulary:
    """Build the vocabulary. If there are too few groups of images for one, the error says what may have merged them."""
    try:
        return Vocabulary.build(train, data.openings, settings.min_answer_count, settings.min_word_groups)
    except InputError as error:
        raise InputError(". ".join([str(error), *data.grouping.notes()])) from error


def _build(config: RunConfig, vocabulary: Vocabulary, train: Questions, saved_backbone: Path | None) -> VQAModel:
    """Build the network. With `saved_backbone`, the backbone reads its files from there, and not by its name."""
    spec = Spec(config.settings, vocabulary.words, config.region_width, saved_backbone)
    return VQAModel(spec, vocabulary.counts(train), config.shares_frozen)


def _load_any_word_vectors(model: VQAModel, vocabulary: Vocabulary) -> None:
    path = getattr(model.settings, "word_vectors", "")
    if path:
        load_word_vectors(model, Path(path), vocabulary.words)
