"""The description of what made a data set's image features, which `data.json` and `run.json` both store.

It lets a run encode new images exactly as its training images were, and refuse features that were made another way.
"""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

UNNAMED_FEATURES = "imported features"  # the name of imported features that the user gave no name
DEFAULT_WHITE = "stretched"  # the `EncoderConfig.white` of new data


@dataclass(frozen=True)
class FusedModel:
    """What fastvqa's own vision transformer, `fastvqa.vision.vit`, needs to run a pretrained model."""

    file: str  # the name of the model's file of weights
    architecture: dict[str, Any]  # the fields of `fastvqa.vision.vit_checkpoint.Architecture`


@dataclass(frozen=True)
class EncoderConfig:
    """What made some features. The fields after `vouched` apply only to the kind "model".

    Attributes:
        kind: "model" for a pretrained vision model that fastvqa ran, "imported" for features from another tool's
            files, or "synthetic" for generated ones.
        name: The model's name on the Hugging Face Hub or its folder; otherwise a name for the features.
        vouched: Whether the user declared that these unnamed imported features are of the same kind as a run's.
        revision: The model's commit on the Hub, or None for a folder.
        grid: The model's patches are averaged into `grid` × `grid` regions. 0 keeps the patches themselves.
        white: The rule for which of an image's values are black and white (see `fastvqa.vision.bit_depth`).
        reduced_decoding: Whether a large JPEG file is decoded at a reduced size, which is faster.
        preprocessing: The fields of `fastvqa.vision.preprocessing.Preprocessing`. Until the model has been loaded,
            and in older data, some or all of them are missing.
        precision: That of the model's matrix products: "fp32", "bf16", "fp16" or "int8".
        fused: How to run the model on fastvqa's fused operators, or None to run it through transformers.
        sha256: The hash of the grid and of the weights as transformers loads them. It identifies the model.
        fused_sha256: The hash of the weights as the fused encoder reads them.
    """

    kind: Literal["model", "imported", "synthetic"]
    name: str
    vouched: bool = False
    revision: str | None = None
    grid: int = 0
    white: str = DEFAULT_WHITE
    reduced_decoding: bool = True
    preprocessing: dict[str, Any] = field(default_factory=dict)
    precision: str = "fp32"
    fused: FusedModel | None = None
    sha256: str | None = None
    fused_sha256: str | None = None

    @property
    def is_model(self) -> bool:
        """Whether a pretrained model made the features, so that fastvqa can make more of them from images."""
        return self.kind == "model"

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read a stored config of today's format. The stored keys say "tuned" for "fused"."""
        if stored["kind"] != "model":
            return cls(kind=stored["kind"], name=stored["name"], vouched=stored.get("vouched", False))
        return cls(
            kind="model",
            name=stored["name"],
            revision=stored["revision"],
            grid=int(stored["grid"]),
            white=stored["white"],
            reduced_decoding=stored["reduced_decoding"],
            preprocessing=stored["preprocessing"],
            precision=stored["precision"],
            fused=FusedModel(**stored["tuned"]) if stored["tuned"] else None,
            sha256=stored.get("sha256"),
            fused_sha256=stored.get("tuned_sha256"),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which leaves out the keys that do not apply."""
        stored: dict[str, Any] = {"kind": self.kind, "name": self.name}
        if self.vouched:
            stored["vouched"] = True
        if not self.is_model:
            return stored
        stored |= {
            "revision": self.revision,
            "grid": str(self.grid),
            "white": self.white,
            "reduced_decoding": self.reduced_decoding,
            "preprocessing": self.preprocessing,
            "precision": self.precision,
            "tuned": asdict(self.fused) if self.fused else None,
        }
        if self.sha256:
            stored["sha256"] = self.sha256
        if self.fused_sha256:
            stored["tuned_sha256"] = self.fused_sha256
        return stored
