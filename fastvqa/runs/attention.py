"""Where in a picture a model looked for its answer."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageStat

from fastvqa.data.question import Question
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.report.attention_map import Attention
from fastvqa.runs.inference import collator_for
from fastvqa.runs.trained import TrainedModel
from fastvqa.vision.encoder import grid_boxes
from fastvqa.vision.images import open_image

_SIDE = 4  # of the grid whose cells are hidden, for pixels and for regions that are too many to hide one by one
_MOST_REGIONS = 64
_LARGEST_PICTURE = 1024  # pixels a side; no backbone reads more, and there is a copy for each cell


@torch.no_grad()
def attention_map(trained: TrainedModel, question: Question, store: FeatureStore) -> Attention | None:
    """The backbone's own attention, or else found by hiding each part in turn. None if the regions have no places."""
    backbones, row = [member.backbone for member in trained.model.members], store.rows[question.image]
    if backbones[0].reads_pixels:
        boxes, hidden = _hidden_pixels(store.load_image(row))
        return Attention(boxes, _falls(trained, question, hidden), by_occlusion=True)
    features, boxes = (array.astype(np.float32) for array in next(store.read([row])))
    if (boxes == boxes[0]).all():
        return None
    if backbones[0].has_attention:
        batch = collator_for(trained.model.eval(), trained.vocabulary, [question], store).batch(np.arange(1))
        with trained.checked_kernels([question], store):
            weights = torch.stack([backbone.region_weights(batch)[0] for backbone in backbones]).mean(0)
        return Attention(boxes, weights.float().cpu().numpy(), by_occlusion=False)
    part = np.arange(len(boxes))
    if len(boxes) > _MOST_REGIONS:
        cell = ((boxes[:, :2] + boxes[:, 2:]) / 2 * _SIDE).astype(int).clip(0, _SIDE - 1)
        part = np.unique(cell[:, 1] * _SIDE + cell[:, 0], return_inverse=True)[1]
    copies = [Regions("whole", features, boxes, (1, 1))]
    for index in range(part.max() + 1):
        rest = features[part != index] if part.any() else features
        copies.append(Regions(str(index), np.where((part == index)[:, None], rest.mean(0), features), boxes, (1, 1)))
    falls = _falls(trained, question, FeatureStore.in_memory(copies, question.image))
    return Attention(boxes, (falls / np.bincount(part))[part].astype(np.float32), by_occlusion=True)


def _hidden_pixels(picture: Image.Image) -> tuple[NDArray[np.float32], FeatureStore]:
    picture.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
    boxes = grid_boxes(_SIDE * _SIDE).astype(np.float32)
    copies, colour = {"whole": picture}, tuple(round(value) for value in ImageStat.Stat(picture).mean)
    for index, box in enumerate((boxes * np.tile(picture.size, 2)).round().astype(int).tolist()):
        copies[str(index)] = picture.copy()
        copies[str(index)].paste(colour, tuple(box))
    return boxes, FeatureStore.from_images(copies, open_image)


def _falls(trained: TrainedModel, question: Question, copies: FeatureStore) -> NDArray[np.float32]:
    """The first of `copies` is whole, and each other has one part hidden."""
    log_p = trained.distribution([question._replace(image=key) for key in copies.rows], copies)
    probability = log_p[:, log_p[0].argmax()].double().exp().numpy()
    falls = (probability[0] - probability[1:]).clip(min=0)
    return (falls / falls.sum() if falls.sum() > 1e-6 else 0 * falls).astype(np.float32)
