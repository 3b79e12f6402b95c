"""Exports a finished run: a folder that answers with no network and no data, and that names no local path.

An export is a run folder without its checkpoints and training fingerprints, and with `(local)` in the place of each
path. It adds:

- `README.md`: a model card in the Hugging Face Hub's format.
- `encoder/`: the image encoder's weights. They stay under their own licence, as a text encoder's do.
- `model.onnx`, `model.onnx.data` and `onnx.json`, with `--onnx`. They hold the weights once more.

To score an export, prepare data with `--encoder EXPORT`, and run `evaluate EXPORT --data DATA`.
"""

import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.models import BACKBONES
from fastvqa.models.text_encoder import DEFAULT_TEXT_ENCODER, NO_TEXT_ENCODER
from fastvqa.report.model_card import ModelFacts, write_card
from fastvqa.runs.config import PATH_PLACEHOLDER, DataSource, RunConfig
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.model_images import open_encoder
from fastvqa.serve.predictor import Predictor
from fastvqa.serve.redaction import redacted_model
from fastvqa.settings import is_import_path
from fastvqa.utils import hub
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, write_json
from fastvqa.utils.outputs import atomic_directory
from fastvqa.vision.transformers_model import save_tower

_PATH_SETTINGS = ("init_from", "weights", "word_vectors")
_MODEL_SETTINGS = ("backbone", "text_encoder", "tokenizer")  # these may name either a model of the hub or a folder
_START_OF_PATH = re.compile(r"~|(\.{0,2}|[A-Za-z]:)/")  # ~, /, ./, ../ or a Windows drive


def export_run(folder: RunFolder, out: Path, onnx: bool, data: Path | None, keep_rare_words: bool) -> None:
    """Write the run in `folder`, which is left as it is, as the new folder `out`.

    Args:
        folder: A finished run.
        out: The folder to make.
        onnx: Whether to add a graph for ONNX Runtime.
        data: The run's training data, if that has moved. Only a run of an earlier release needs it.
        keep_rare_words: Whether such a run may keep the words that few groups of its training questions used.
    """
    _check_exportable(folder, onnx)
    step_count = 4 if onnx else 3
    with atomic_directory(out, manifest=folder.manifest.name) as draft:
        log(f"step 1 of {step_count}: reading the run")
        trained, metrics = redacted_model(folder, data, keep_rare_words, scratch=draft)
        log(f"step 2 of {step_count}: writing the model and its encoders")
        exported = RunFolder(draft, folder.trusted)
        config = trained.config
        if trained.needs_encoder:
            config = replace(config, encoder=_save_encoder(trained, exported.encoder))
        config = _config_without_paths(config)
        exported.start(config, trained.vocabulary, fingerprints=None)
        trained.save(exported)
        for file in exported.backbone.rglob("*config.json"):  # transformers notes there where it loaded a model from
            write_json(file, _without_paths(read_json(file)))
        metrics = metrics | {"backbone": config.settings.backbone}
        write_json(exported.metrics, metrics)
        log(f"step 3 of {step_count}: checking that the export opens, and writing its model card")
        Predictor(draft, "cpu", *folder.trusted)  # opening it checks every tensor's checksum, and the encoder's hash
        write_card(draft / "README.md", _card_facts(out.resolve().name, trained, config, onnx), metrics)
        if onnx:
            log(f"step 4 of {step_count}: making the ONNX graph, which takes longest")
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to its makers
            from fastvqa.serve.onnx_export import add_onnx  # its libraries are optional

            add_onnx(exported, trained)


def _check_exportable(folder: RunFolder, onnx: bool) -> None:
    seeds = list(folder.seeds().values())
    if seeds:
        raise InputError(f"{folder.path} holds several seeds; export one of them, such as {seeds[0].path}")
    folder.refuse_if_exported()
    if onnx and not (find_spec("onnxruntime") and find_spec("onnxscript")):
        raise InputError("--onnx needs ONNX's libraries: in fastvqa's folder, run `pip install '.[onnx]'`")


def _save_encoder(trained: TrainedModel, folder: Path) -> EncoderConfig:
    """Save the image encoder's weights in `folder`, and return its config, with the preprocessing filled in."""
    config = open_encoder(trained).config
    save_tower(config.name, config.revision, folder)
    if config.fused:
        return replace(config, fused=replace(config.fused, file="model.safetensors"))
    return config


def _card_facts(name: str, trained: TrainedModel, config: RunConfig, onnx: bool) -> ModelFacts:
    """Collect what the model card says. `config` is the exported one, which names no local path."""
    encoder_name = config.encoder.name if config.encoder else None
    is_hub_encoder = trained.needs_encoder and encoder_name != PATH_PLACEHOLDER
    is_recalibrated = config.calibration_data.fingerprint != config.data.fingerprint
    text_encoder = getattr(config.settings, "text_encoder", NO_TEXT_ENCODER)
    return ModelFacts(
        name=name,
        settings=config.settings,
        training_data=config.data.name,
        is_synthetic=config.data.path is None,
        recalibration_data=config.calibration_data.name if is_recalibrated else None,
        encoder_name=encoder_name,
        encoder_precision=config.encoder.precision if config.encoder and config.encoder.is_model else None,
        includes_encoder=trained.needs_encoder,
        base_model=encoder_name if is_hub_encoder else None,
        text_encoder=None if text_encoder.lower() == NO_TEXT_ENCODER else text_encoder,
        region_width=config.region_width,
        reads_pixels=trained.model.backbone.reads_pixels,
        answer_count=len(trained.vocabulary.answers),
        word_count=len(trained.vocabulary.words),
        has_ood_check=trained.scorer.familiarity is not None,
        has_retrieval_head=trained.model.memory is not None,
        has_onnx=onnx,
    )


def _config_without_paths(config: RunConfig) -> RunConfig:
    """Return the export's config, in which a placeholder stands for every local path."""
    encoder = config.encoder
    if encoder:
        encoder = EncoderConfig.from_json(_without_paths(encoder.to_json()))
    return replace(
        config,
        settings=config.settings.replace(**_settings_without_paths(vars(config.settings))),
        given=_settings_without_paths(config.given),
        encoder=encoder,
        data=_source_without_path(config.data),
        calibration_data=_source_without_path(config.calibration_data),
        is_exported=True,
    )


def _settings_without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    cleaned = _without_paths(settings)
    for name in _PATH_SETTINGS:
        if settings.get(name):
            cleaned[name] = PATH_PLACEHOLDER
    for name in _MODEL_SETTINGS:
        if settings.get(name) and not _is_public_model(settings[name]):
            cleaned[name] = PATH_PLACEHOLDER
    return cleaned


def _source_without_path(source: DataSource) -> DataSource:
    if source.path is None:  # which marks synthetic data, and so must stay
        return source
    return replace(source, path="")


def _is_public_model(name: str) -> bool:
    """Return whether `name` is certainly no folder.

    A relative path looks like a name on the hub, and the run may have been trained from another working directory.
    So a name counts as the hub's only if the hub's cache has it.
    """
    is_built_in = name in BACKBONES or name.lower() in (NO_TEXT_ENCODER, DEFAULT_TEXT_ENCODER.lower())
    return is_built_in or is_import_path(name) or hub.is_in_cache(name)


def _without_paths(value: Any) -> Any:
    """Replace each text that looks like a path with the placeholder, in `value` or at any depth of a dict."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, str) and _looks_like_path(value):
        return PATH_PLACEHOLDER
    return value


def _looks_like_path(text: str) -> bool:
    """Judge a text that may be anything, such as a setting of a user's class. A bare word is never a path."""
    with_slashes = text.replace("\\", "/")  # the run may come from Windows
    if "/" not in with_slashes.rstrip("/"):
        return False
    return bool(_START_OF_PATH.match(with_slashes)) or os.path.exists(text)
