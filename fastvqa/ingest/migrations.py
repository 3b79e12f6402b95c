"""Upgrades the stored descriptions of prepared data and of image encoders to today's format, in memory.

Besides `fastvqa.runs.migrations`, no other module asks which release wrote a file. The stored questions and the index
of images need no upgrade: each field that older ones lack has a default that says what its absence meant.
"""

from typing import Any

from PIL.Image import Resampling

# What the manifest of prepared data meant before it had these keys.
_EARLIER_DATA: dict[str, Any] = {"near_copies": None, "tight_groups": False, "lookalikes": 0}
# How a pretrained encoder behaved before its config had these keys.
_EARLIER_ENCODER: dict[str, Any] = {
    "grid": "0",
    "precision": "fp32",  # new images were encoded in float32, whatever precision had made the stored features
    "preprocessing": {"resample": int(Resampling.BICUBIC)},
    "reduced_decoding": False,
    "revision": None,
    "tuned": None,
    "white": "power of two",
}


def upgrade_data_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest of prepared data, of any format, with every key of today's format."""
    return _EARLIER_DATA | stored | {"encoder": upgrade_encoder(stored["encoder"])}


def upgrade_encoder(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return an encoder's stored config with every key of today's format.

    Only the config of a pretrained model has gained keys. None, which stands for data without images, stays None.
    """
    if stored and stored["kind"] == "model":
        return _EARLIER_ENCODER | stored
    return stored
