"""Finds where in an image a model looked for its answer.

A backbone with attention over image regions says so itself. For any other it is found by occlusion: each part of the
image is hidden in turn, and is weighted by how far the answer's probability then drops.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageStat

from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.report.attention_map import Attention
from fastvqa.runs.inference import collator_for
from fastvqa.runs.trained import TrainedModel
from fastvqa.vision.encoding_loops import grid_boxes
from fastvqa.vision.images import open_image

Floats = NDArray[np.float32]

_GRID_SIDE = 4  # cells along a side of the grid by which pixels, and regions that are too many, are hidden
_MAX_SINGLE_REGIONS = 64  # that are hidden one by one
_MAX_IMAGE_SIDE = 1024  # in pixels; no backbone reads more, and there is a copy of the image for each cell
_MIN_TOTAL_DROP = 1e-6  # below this, no part matters and the drops are only rounding


@torch.no_grad()
def attention_map(trained: TrainedModel, question: Question, store: FeatureStore) -> Attention | None:
    """Return boxes in the question's image, and the weight of each in the answer. None if the regions have no boxes."""
    backbone = trained.model.members[0].backbone
    row = store.rows[question.image]
    if backbone.reads_pixels:
        return _occlude_pixels(trained, question, store.load_image(row))
    features, boxes = next(store.read([row]))
    boxes = boxes.astype(np.float32)
    if (boxes == boxes[0]).all():  # as they are stored for features that came without boxes
        return None
    if backbone.has_attention:
        return Attention(boxes, _own_attention(trained, question, store), by_occlusion=False)
    return _occlude_regions(trained, question, features.astype(np.float32), boxes)


def _own_attention(trained: TrainedModel, question: Question, store: FeatureStore) -> Floats:
    """Return the backbone's attention weight for each region, averaged over the members of an ensemble."""
    model = trained.model.eval()
    questions = trained.respelled(Questions.of([question]))
    batch = collator_for(model, trained.vocabulary, questions, store).batch(np.arange(1))
    with trained.checked_kernels(questions, store):
        weights = torch.stack([member.backbone.region_weights(batch)[0] for member in model.members]).mean(0)
    return weights.float().cpu().numpy()


def _occlude_pixels(trained: TrainedModel, question: Question, image: Image.Image) -> Attention:
    """Weigh each cell of a grid, by painting it over in the image's mean colour."""
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    mean_colour = tuple(round(value) for value in ImageStat.Stat(image).mean)
    boxes = grid_boxes(_GRID_SIDE * _GRID_SIDE).astype(np.float32)  # as fractions of the image's sides
    pixel_boxes = (boxes * np.tile(image.size, 2)).round().astype(int).tolist()
    copies = {"whole": image}
    for index, box in enumerate(pixel_boxes):
        occluded = image.copy()
        occluded.paste(mean_colour, tuple(box))
        copies[str(index)] = occluded
    drops = _probability_drops(trained, question, FeatureStore.from_images(copies, open_image))
    return Attention(boxes, drops, by_occlusion=True)


def _occlude_regions(trained: TrainedModel, question: Question, features: Floats, boxes: Floats) -> Attention:
    """Weigh each region, by replacing its features [regions, width] with the mean of those that stay visible."""
    part_of_region = _parts_to_hide(boxes)
    part_count = part_of_region.max() + 1
    copies = [Regions("whole", features, boxes, (1, 1))]
    for part in range(part_count):
        is_hidden = part_of_region == part
        visible = features[~is_hidden] if part_count > 1 else features
        occluded = np.where(is_hidden[:, None], visible.mean(0), features)
        copies.append(Regions(str(part), occluded, boxes, (1, 1)))
    drops = _probability_drops(trained, question, FeatureStore.in_memory(copies, question.image))
    drop_per_region = drops / np.bincount(part_of_region)  # the regions of a part divide its drop evenly
    return Attention(boxes, drop_per_region[part_of_region].astype(np.float32), by_occlusion=True)


def _parts_to_hide(boxes: Floats) -> NDArray[np.int64]:
    """Number, from 0, the part with which each region is hidden: itself or, if they are many, its cell of a grid."""
    if len(boxes) <= _MAX_SINGLE_REGIONS:
        return np.arange(len(boxes))
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    columns, rows = (centres * _GRID_SIDE).astype(int).clip(0, _GRID_SIDE - 1).T
    _, parts = np.unique(rows * _GRID_SIDE + columns, return_inverse=True)
    return parts


def _probability_drops(trained: TrainedModel, question: Question, copies: FeatureStore) -> Floats:
    """Return how far the best answer's probability drops with each part hidden, scaled to sum to 1, or else all 0.

    The first image of `copies` is whole, and each other has one part hidden.
    """
    log_p = trained.distribution(Questions.of(question._replace(image=key) for key in copies.rows), copies)
    best_answer = log_p[0].argmax()
    probabilities = log_p[:, best_answer].double().exp().numpy()
    drops = (probabilities[0] - probabilities[1:]).clip(min=0)
    if drops.sum() > _MIN_TOTAL_DROP:
        return (drops / drops.sum()).astype(np.float32)
    return np.zeros(len(drops), np.float32)
