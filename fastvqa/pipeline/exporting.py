"""Writes a finished run as a folder that needs nothing else, and that says nothing of the machine it came from."""

import os
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from fastvqa.data.library_model import load_tower
from fastvqa.inference.predictor import Predictor, open_encoder
from fastvqa.inference.trained import TrainedModel
from fastvqa.plugins import ROLES
from fastvqa.report.model_card import write_card
from fastvqa.run.record import DataSource, Record
from fastvqa.run.run_folder import RunFolder
from fastvqa.settings import is_import_path
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import built_aside, read_json, write_json

LOCAL = "(local)"  # stands in the place of a path
_PATH_SETTINGS = ("init_from", "weights", "word_vectors")


def export_run(folder: RunFolder, out: Path, onnx: bool) -> None:
    """`folder` is only read."""
    if seeds := list(folder.seeds().values()):
        raise InputError(f"{folder.path} holds several seeds; export one of them, such as {seeds[0].path}")
    folder.refuse_if_exported()
    if onnx and not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise InputError("--onnx needs ONNX's libraries: in fastvqa's folder, run `pip install '.[onnx]'`")
    with built_aside(out) as draft:
        trained, new = TrainedModel.load(folder, torch.device("cpu")), RunFolder(draft, folder.trusted)
        record, metrics = trained.record, read_json(folder.metrics)
        encoder = _save_encoder(trained, new.encoder) if trained.needs_encoder else record.encoder
        new.start(_exported(replace(record, encoder=encoder)), trained.vocabulary, seen=None)
        trained.save(new)
        for file in new.backbone.glob("*config.json"):
            write_json(file, _without_paths(read_json(file)))
        write_json(new.metrics, metrics | {"backbone": _without_paths(metrics["backbone"])})
        # Opening it checks every tensor's checksum, and the encoder's hash.
        copy = Predictor(draft, "cpu", *folder.trusted).trained
        facts = _card_facts(copy, _without_paths(encoder)) | {"name": out.resolve().name, "onnx": onnx}
        write_card(draft / "README.md", read_json(new.metrics), facts)
        if onnx:
            from fastvqa.pipeline.onnx_export import add_onnx  # whose libraries are an extra

            add_onnx(new, trained)


def _save_encoder(trained: TrainedModel, folder: Path) -> dict[str, Any]:
    """Returns its record, which now holds all that the model's other files said."""
    record = open_encoder(trained).record
    load_tower(record["name"], record["revision"]).save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # which that library makes private
        shutil.copymode(folder / "config.json", weights)
    return record | {"tuned": record["tuned"] and record["tuned"] | {"file": "model.safetensors"}}


def _card_facts(trained: TrainedModel, encoder: dict[str, Any] | None) -> dict[str, Any]:
    settings, memory, has_tower = trained.record.settings, trained.model.memory, trained.needs_encoder
    classes = {role: getattr(settings, role) for role in ROLES}
    takes_pictures = has_tower or trained.model.backbone.reads_pixels
    return {
        "encoder": encoder,
        "has_tower": has_tower,
        "base_model": encoder["name"] if encoder and has_tower and encoder["name"] != LOCAL else None,
        "own_classes": {role: path for role, path in classes.items() if is_import_path(path)},
        "picture_argument": ', "picture.jpg"' if takes_pictures else ', features="picture.npy"' if encoder else "",
        "vocabulary": trained.vocabulary,
        "has_familiarity": trained.scorer.familiarity is not None,
        "remembered": memory.questions if memory else 0,
    }


def _exported(record: Record) -> Record:
    def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
        return _without_paths(settings) | {name: LOCAL for name in _PATH_SETTINGS if settings.get(name)}

    def without_place(data: DataSource) -> DataSource:
        return replace(data, path=None if data.path is None else "")

    return replace(
        record,
        settings=record.settings.replace(**without_paths(vars(record.settings))),
        given=without_paths(record.given),
        encoder=_without_paths(record.encoder),
        data=without_place(record.data),
        calibration_data=without_place(record.calibration_data),
        is_exported=True,
    )


def _without_paths(value: Any) -> Any:
    """A name on the hub has one slash at most. A bare word stays, even if a file has that name."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if not isinstance(value, str) or "/" not in value.rstrip("/"):
        return value
    return LOCAL if value.startswith(("/", "./", "../", "~")) or os.path.exists(value) else value
