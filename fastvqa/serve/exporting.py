"""Writes a finished run as a folder that needs nothing else, and that says nothing of the machine it came from."""

import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.models import BACKBONES
from fastvqa.report.model_card import ModelFacts, write_card
from fastvqa.runs.config import PATH_PLACEHOLDER, DataSource, RunConfig
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.serve.predictor import Predictor, open_encoder
from fastvqa.serve.redaction import shareable
from fastvqa.settings import is_import_path
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, write_json
from fastvqa.utils.outputs import atomic_directory
from fastvqa.vision.transformers_model import save_tower

_PATH_SETTINGS = ("init_from", "weights", "word_vectors")
_MODEL_SETTINGS = ("backbone", "tokenizer")  # which may name either a model of the hub or a folder
_START_OF_PATH = re.compile(r"~|(\.{0,2}|[A-Za-z]:)/")


def export_run(folder: RunFolder, out: Path, onnx: bool, data: Path | None, keep_rare_words: bool) -> None:
    """Writes the run of `folder`, which is only read, to `out`. The last two arguments are those of `shareable`."""
    if seeds := list(folder.seeds().values()):
        raise InputError(f"{folder.path} holds several seeds; export one of them, such as {seeds[0].path}")
    folder.refuse_if_exported()
    if onnx and not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise InputError("--onnx needs ONNX's libraries: in fastvqa's folder, run `pip install '.[onnx]'`")
    with atomic_directory(out, manifest=folder.manifest.name) as draft:
        trained, metrics = shareable(folder, data, keep_rare_words, scratch=draft)
        new = RunFolder(draft, folder.trusted)
        encoder = _save_encoder(trained, new.encoder) if trained.needs_encoder else trained.config.encoder
        record = _exported(replace(trained.config, encoder=encoder))
        new.start(record, trained.vocabulary, seen=None)
        trained.save(new)
        for file in new.backbone.glob("*config.json"):
            write_json(file, _without_paths(read_json(file)))
        metrics = metrics | {"backbone": record.settings.backbone}
        write_json(new.metrics, metrics)
        Predictor(draft, "cpu", *folder.trusted)  # which checks every tensor's checksum, and the encoder's hash
        write_card(draft / "README.md", _card_facts(out.resolve().name, trained, record, onnx), metrics)
        if onnx:
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to its makers
            from fastvqa.serve.onnx_export import add_onnx  # whose libraries are an extra

            add_onnx(new, trained)


def _save_encoder(trained: TrainedModel, folder: Path) -> EncoderConfig:
    """Returns its record, which now holds all that the model's other files said."""
    record = open_encoder(trained).config
    save_tower(record.name, record.revision, folder)
    if record.fused:
        return replace(record, fused=replace(record.fused, file="model.safetensors"))
    return record


def _card_facts(name: str, trained: TrainedModel, config: RunConfig, onnx: bool) -> ModelFacts:
    """Collect what the model card says. `config` is the exported one, which names no local path."""
    encoder_name = config.encoder.name if config.encoder else None
    is_hub_encoder = trained.needs_encoder and encoder_name != PATH_PLACEHOLDER
    is_recalibrated = config.calibration_data.fingerprint != config.data.fingerprint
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
        region_width=config.region_width,
        reads_pixels=trained.model.backbone.reads_pixels,
        answer_count=len(trained.vocabulary.answers),
        word_count=len(trained.vocabulary.words),
        has_ood_check=trained.scorer.familiarity is not None,
        has_retrieval_head=trained.model.memory is not None,
        has_onnx=onnx,
    )


def _exported(record: RunConfig) -> RunConfig:
    def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
        paths = [name for name in _PATH_SETTINGS if settings.get(name)]
        paths += [name for name in _MODEL_SETTINGS if settings.get(name) and not _is_public(settings[name])]
        return _without_paths(settings) | dict.fromkeys(paths, PATH_PLACEHOLDER)

    def without_place(data: DataSource) -> DataSource:
        return replace(data, path=None if data.path is None else "")

    return replace(
        record,
        settings=record.settings.replace(**without_paths(vars(record.settings))),
        given=without_paths(record.given),
        encoder=record.encoder and EncoderConfig.from_json(_without_paths(record.encoder.to_json())),
        data=without_place(record.data),
        calibration_data=without_place(record.calibration_data),
        is_exported=True,
    )


def _is_public(model: str) -> bool:
    """A folder's name cannot be told from the hub's by its look, nor by this working directory."""
    return model in BACKBONES or is_import_path(model) or hub.is_in_cache(model)


def _without_paths(value: Any) -> Any:
    """For texts that may be anything, such as the settings of a user's class. A bare word is never taken for a path."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    slashed = value.replace("\\", "/")  # the run may come from Windows
    if "/" not in slashed.rstrip("/"):
        return value
    return PATH_PLACEHOLDER if _START_OF_PATH.match(slashed) or os.path.exists(value) else value
