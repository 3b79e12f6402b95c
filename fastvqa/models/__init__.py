"""Backbones: each turns a question and its image into one vector."""

from pathlib import Path

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.updn import UpDn
from fastvqa.models.zoo.ban import BAN
from fastvqa.models.zoo.beit3 import BEiT3
from fastvqa.models.zoo.mcan import MCAN
from fastvqa.models.zoo.movie_mcan import MoViEMCAN
from fastvqa.models.zoo.pretrained import Lxmert, TextWithMCAN, Vilt, VisualBert
from fastvqa.models.zoo.pythia import Pythia
from fastvqa.models.zoo.vilbert import ViLBERT
from fastvqa.models.zoo.vision_language import Blip, Idefics3, Siglip, VisionLanguage
from fastvqa.settings import Setting, is_import_path
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError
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
# By transformers' model_type. Any other model that reads text counts as "text".
_KINDS: dict[str, type[Backbone]] = {
    "lxmert": Lxmert,
    "visual_bert": VisualBert,
    "vilt": Vilt,
    "text": TextWithMCAN,
    "blip": Blip,
    "siglip": Siglip,
    "idefics3": Idefics3,
}


def built_in_backbones() -> dict[str, type[Backbone]]:
    """Those with a name of their own, and then the kinds of transformers model."""
    return BACKBONES | {f"<{kind} model>": backbone for kind, backbone in _KINDS.items()}


def backbone_class(name: str, saved: Path | None = None, vision_tower: bool = True) -> type[Backbone]:
    """A transformers model's kind is read from `saved` if that exists, so that a finished run needs no hub."""
    if name in BACKBONES:
        return BACKBONES[name]
    if is_import_path(name):
        return import_class(name, Backbone)
    config = hub.load_config(saved if saved and saved.exists() else name)
    if not hasattr(getattr(config, "text_config", config), "vocab_size"):
        raise InputError(f"--backbone {name} reads no text; a vision model goes to `prepare --encoder`")
    kind = _KINDS.get(config.model_type, TextWithMCAN)
    return TextWithMCAN if issubclass(kind, VisionLanguage) and not vision_tower else kind
