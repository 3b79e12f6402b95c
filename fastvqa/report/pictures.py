"""Pictures, and maps of where a model looked in them."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.inference.attention import Attention, where_it_looked
from fastvqa.inference.trained import TrainedModel
from fastvqa.utils.errors import InputError

_THUMBNAIL = 224  # pixels a side
_HEAT, _OUTLINE = (255, 140, 0), (255, 230, 80)
_LARGE = 30_000_000  # parameters
_STANDS_OUT = 1.25  # times the mean weight


class Thumbnails(NamedTuple):
    picture: str = ""  # each is a data URI, or empty
    attention: str = ""
    by_occlusion: bool = False


def fitted(picture: Image.Image, side: int) -> Image.Image:
    scale = side / max(picture.size)
    return picture.resize((max(1, round(scale * picture.width)), max(1, round(scale * picture.height))))


def draw_attention(picture: Image.Image, attention: Attention) -> Image.Image:
    """Tints each place by its weight per area, and outlines the heaviest box with its share."""
    width, height = picture.size
    boxes = (attention.boxes.clip(0, 1) * [width, height, width, height]).round().astype(int).tolist()
    density = np.zeros((height, width))
    for (left, top, right, bottom), weight in zip(boxes, attention.weights.tolist(), strict=True):
        density[top:bottom, left:right] += weight / max(1, (right - left) * (bottom - top))
    # Against at least thrice the even density, so that attention that is nearly even looks so.
    heat = density / max(density.max(), 3 / density.size)
    grey = ImageOps.grayscale(picture).convert("RGB")
    mask = Image.fromarray((150 * heat).round().astype(np.uint8))
    drawn = Image.composite(Image.new("RGB", picture.size, _HEAT), grey, mask)
    best = int(attention.weights.argmax())
    left, top, right, bottom = boxes[best]
    if attention.weights[best] > _STANDS_OUT * attention.weights.mean() and left < right and top < bottom:
        pen, line = ImageDraw.Draw(drawn), max(2, max(picture.size) // 200)
        pen.rectangle((left, top, right - 1, bottom - 1), outline=_OUTLINE, width=line)
        label, font = f"{attention.weights[best]:.0%}", ImageFont.load_default(7 * line)
        pen.text((left + 2 * line, top + line), label, _OUTLINE, font, stroke_width=line // 2 + 1, stroke_fill="black")
    return drawn


def _data_uri(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def thumbnails(trained: TrainedModel, question: Question, store: FeatureStore | None) -> Thumbnails:
    """Empty for imported features, and for a picture whose file has gone or changed since it was prepared."""
    if store is None or not (entry := store.entries[store.rows[question.image]]).path:
        return Thumbnails()
    try:
        picture = store.picture(store.rows[question.image])
    except InputError:
        return Thumbnails()
    if entry.size and tuple(entry.size) != picture.size:
        return Thumbnails()
    picture, backbone = fitted(picture, _THUMBNAIL), trained.model.members[0].backbone
    # Occlusion runs the model many times for each question, which for a large one could outlast its training.
    size = sum(parameter.numel() for parameter in trained.model.parameters())
    is_quick = backbone.has_attention or (not backbone.reads_pixels and size < _LARGE)
    attention = where_it_looked(trained, question, store) if is_quick else None
    if attention is None:
        return Thumbnails(_data_uri(picture))
    return Thumbnails(_data_uri(picture), _data_uri(draw_attention(picture, attention)), attention.by_occlusion)
