"""Checks that the images of a data set were encoded as those that a model was trained on.

Features from another encoder may have the right shape, and would then give wrong answers without any error.
"""

from fastvqa.data.dataset import VQADataset
from fastvqa.data.encoder_config import UNNAMED_FEATURES, EncoderConfig
from fastvqa.data.store import FeatureStore
from fastvqa.reliability.extractor_check import is_from_another_extractor
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.errors import InputError
from fastvqa.vision.images import reads_differently
from fastvqa.vision.preprocessing import differing_fields

_HOW_TO_ENCODE = "`prepare --encoder RUN` encodes images as a run needs them"


def compatible_store(trained: TrainedModel, data: VQADataset) -> FeatureStore | None:
    """Return the data's store of images for the model to read, or None if the model sees no images.

    Raises:
        InputError: If the model needs images, and the data has none or has them in another form.
    """
    config = trained.config
    backbone = trained.model.backbone
    needed = config.encoder
    if needed is None:
        return None
    found = data.encoder
    store = data.store
    if found is None or store is None:
        raise InputError(f"the model needs features from {needed.name}, and {data.name} has no images")
    if needed.kind == found.kind and needed.white != found.white:
        _check_same_reading(store, data.name, needed.white, found.white)
    if backbone.reads_pixels:  # then it reads the image files, and the stored features do not matter
        return store

    _check_same_encoder(needed, found, data.name)
    if store.width != config.region_width:
        raise InputError(f"the model needs features of width {config.region_width}, and {data.name} has {store.width}")
    if data.fingerprint == config.data.fingerprint:  # the training data passes the remaining checks
        return store
    if backbone.reads_boxes:
        check_boxes(config.settings.backbone, data)
    # Imported features without a name say nothing of what made them, unless the user has vouched for them.
    is_known_only_by_width = needed.name == UNNAMED_FEATURES and not found.vouched
    if is_known_only_by_width and trained.scorer.familiarity:
        _check_feature_values(store, data.name, trained.scorer.familiarity)
    return store


def check_boxes(backbone: str, data: VQADataset) -> None:
    """Raise `InputError` if the data's image regions have no boxes, which the backbone of that name needs."""
    if data.store and not data.store.has_boxes():
        raise InputError(
            f"{backbone} needs the regions' boxes, and the features of {data.name} have none; "
            "prepare features that come with boxes, or use --images"
        )


def _check_same_encoder(needed: EncoderConfig, found: EncoderConfig, data_name: str) -> None:
    """Raise `InputError` unless the two configs describe one encoder, with one preprocessing."""
    needs = f"the model needs features from {needed.name}, and {data_name} has them from"
    if needed.sha256:  # a pretrained encoder is known by its weights, wherever they lie and whatever their name
        if needed.sha256 != found.sha256:
            source = f"other weights of {found.name}" if needed.name == found.name else found.name
            raise InputError(f"{needs} {source}; {_HOW_TO_ENCODE}")
    elif needed.name != found.name:
        raise InputError(f"{needs} {found.name}")

    differences = differing_fields(needed.preprocessing, found.preprocessing)
    if differences:
        raise InputError(
            f"the images of {data_name} and the model's differ in their preprocessing ({', '.join(differences)}); "
            f"{_HOW_TO_ENCODE}"
        )


def _check_feature_values(store: FeatureStore, data_name: str, detector: OutOfDistributionDetector) -> None:
    """Raise `InputError` if the features' statistics show another extractor than that of the training features."""
    training_mean = detector.centre.cpu()
    training_spread = 1 / detector.scale.cpu()
    if is_from_another_extractor(store, training_mean, training_spread):
        raise InputError(
            f"the features of {data_name} have the model's width, but their values show another kind of features; "
            "extract them as the training features were. If they were, and only the images differ, prepare them with "
            f"--features-name '{UNNAMED_FEATURES}'"
        )


def _check_same_reading(store: FeatureStore, data_name: str, needed: str, found: str) -> None:
    """Raise `InputError` for any image that the model's rule for white and the data's read differently."""
    for entry in store.entries:
        if entry.path and reads_differently(entry.path, needed, found):
            raise InputError(
                f"{data_name} has images of more than 8 bits or of little contrast, such as {entry.key}, which were "
                "scaled differently from the model's training images; `prepare --encoder RUN` reads them as the run did"
            )
