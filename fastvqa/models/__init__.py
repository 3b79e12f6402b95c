"""Backbones: each turns a question and its image into one vector."""

from pathlib import Path

from fastvqa.data.batch import Batch
from fastvqa.models import pretrained, vision_language
from fastvqa.models.ban import BAN
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.beit3 import BEiT3
from fastvqa.models.mcan import MCAN
from fastvqa.models.movie_mcan import MoViEMCAN
from fastvqa.models.pythia import Pythia
from fastvqa.models.updn import UpDn
from fastvqa.models.vilbert import ViLBERT
from fastvqa.settings import Setting, is_import_path
from fastvqa.utils.imports import import_class

__all__ = ["BACKBONES", "Backbone", "Batch", "Encoding", "Setting", "Spec", "backbone_class", "region_mask"]

BACKBONES: dict[str, type[Backbone]] = {
    "updn": UpDn,
    "pythia": Pythia,
    "ban": BAN,
    "mcan": MCAN,
    "movie-mcan": MoViEMCAN,
    "vilbert": ViLBERT,
    "beit3": BEiT3,
}
pretrained.KINDS.update(vision_language.KINDS)


def built_in_backbones() -> dict[str, type[Backbone]]:
    """Those with a name of their own, and then the kinds of transformers model."""
    return BACKBONES | {f"<{kind} model>": backbone for kind, backbone in pretrained.KINDS.items()}


def backbone_class(name: str, saved: Path | None = None, vision_tower: bool = True) -> type[Backbone]:
    """A transformers model's kind is read from `saved` if that exists, so that a finished run needs no hub."""
    if name in BACKBONES:
        return BACKBONES[name]
    if is_import_path(name):
        return import_class(name, Backbone)
    kind = pretrained.pretrained_class(saved if saved and saved.exists() else name)
    return pretrained.TextWithMCAN if issubclass(kind, vision_language.VisionLanguage) and not vision_tower else kind
