"""Backbones: networks that turn a question and its image into one vector, and the names by which a run chooses them.

UpDn, the default, is always imported. The others lie in `zoo/`, and each is imported only when it is asked for.
"""

from collections import UserDict
from pathlib import Path

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.options import ZOO_OPTIONS
from fastvqa.models.updn import UpDn
from fastvqa.settings import Setting, is_import_path
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError
from fastvqa.utils.imports import import_class

__all__ = ["BACKBONES", "Backbone", "Batch", "Encoding", "Setting", "Spec", "backbone_class", "region_mask"]


class _LazyClasses(UserDict):
    """Backbone classes by name. A class that is stored as "module:Class" is imported when it is looked up."""

    def __getitem__(self, name: str) -> type[Backbone]:
        entry = self.data[name]
        return import_class(entry, Backbone) if isinstance(entry, str) else entry


# The class for each name that `--backbone` takes. One that is given by its path lists its settings in ZOO_OPTIONS.
BACKBONES = _LazyClasses(
    {
        "updn": UpDn,
        "pythia": "fastvqa.models.zoo.pythia:Pythia",
        "ban": "fastvqa.models.zoo.ban:BAN",
        "mcan": "fastvqa.models.zoo.mcan:MCAN",
        "movie-mcan": "fastvqa.models.zoo.movie_mcan:MoViEMCAN",
        "vilbert": "fastvqa.models.zoo.vilbert:ViLBERT",
        "beit3": "fastvqa.models.zoo.beit3:BEiT3",
    }
)
# The class that wraps a transformers model, by its `model_type`. Any other model that reads text counts as "text".
_WRAPPERS = _LazyClasses(
    {
        "lxmert": "fastvqa.models.zoo.region_transformers:Lxmert",
        "visual_bert": "fastvqa.models.zoo.region_transformers:VisualBert",
        "vilt": "fastvqa.models.zoo.vilt:Vilt",
        "text": "fastvqa.models.zoo.text_mcan:TextWithMCAN",
        "blip": "fastvqa.models.zoo.blip:Blip",
        "siglip": "fastvqa.models.zoo.siglip:Siglip",
        "idefics3": "fastvqa.models.zoo.idefics3:Idefics3",
    }
)


def backbone_class(name: str, saved: Path | None = None, vision_tower: bool = True) -> type[Backbone]:
    """Return the class that `--backbone name` stands for.

    Args:
        name: A key of `BACKBONES`, a user's `module:Class`, or the name or folder of a transformers model.
        saved: Where a run saved its backbone. If that folder exists, a transformers model's configuration is read from
            it, so that a finished run needs no hub.
        vision_tower: False for a stored run that used only the text encoder of a vision-language model.

    Raises:
        InputError: If the class or the model cannot be loaded, or if the model reads no text.
    """
    if name in BACKBONES:
        return BACKBONES[name]
    if is_import_path(name):
        return import_class(name, Backbone)
    config = hub.load_config(saved if saved and saved.exists() else name)
    text_config = getattr(config, "text_config", config)
    if not hasattr(text_config, "vocab_size"):
        raise InputError(f"--backbone {name} reads no text; a vision model goes to `prepare --encoder`")
    if config.model_type not in _WRAPPERS:
        return _WRAPPERS["text"]
    wrapper = _WRAPPERS[config.model_type]
    if "vision_tower" in wrapper.all_options() and not vision_tower:
        return _WRAPPERS["text"]
    return wrapper


def built_in_backbones() -> dict[str, type[Backbone]]:
    """Import and return every built-in backbone: first those of `BACKBONES`, then the wrappers of transformers."""
    return dict(BACKBONES) | {f"<{model_type} model>": wrapper for model_type, wrapper in _WRAPPERS.items()}


def built_in_backbone_options() -> dict[str, Setting]:
    """Return the settings of every built-in backbone by name, without importing any of `zoo/`."""
    options: dict[str, Setting] = {}
    for entry in BACKBONES.data.values():
        if not isinstance(entry, str):
            options |= entry.all_options()
    return options | ZOO_OPTIONS
