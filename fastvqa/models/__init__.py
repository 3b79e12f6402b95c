"""Backbones: each turns a question and its image into one vector."""

import pkgutil

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Spec, region_mask
from fastvqa.settings import is_import_path
from fastvqa.utils.errors import InputError

__all__ = ["Backbone", "Batch", "Spec", "build_backbone", "region_mask"]

# Imported only when chosen, since transformers takes seconds to load.
_BUILT_IN = {
    "updn": "fastvqa.models.updn:UpDn",
    "pythia": "fastvqa.models.pythia:Pythia",
    "mcan": "fastvqa.models.mcan:MCAN",
}


def build_backbone(spec: Spec) -> Backbone:
    name = spec.settings.backbone
    if name in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN[name])(spec)
    if not is_import_path(name):
        from fastvqa.models.pretrained import pretrained_backbone

        return pretrained_backbone(spec)
    try:
        chosen = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"--backbone {name} cannot be imported: {error}") from error
    if not (isinstance(chosen, type) and issubclass(chosen, Backbone)):
        raise InputError(f"--backbone {name} must be a subclass of fastvqa.models.Backbone")
    return chosen(spec)
