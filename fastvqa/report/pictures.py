"""Pictures, and maps of where a model looked in them."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fastvqa.inference.attention import Attention

_THUMBNAIL = 224  # pixels a side
_HEAT, _OUTLINE = (255, 140, 0), (255, 230, 80)
_STANDS_OUT = 1.25  # times the mean weight


class Thumbnails(NamedTuple):
    picture: str = ""  # each is a data URI, or empty
    attention: str = ""
    by_occlusion: bool = False


def resized(picture: Image.Image, side: int) -> Image.Image:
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


def thumbnails(picture: Image.Image, attention: Attention | None) -> Thumbnails:
    picture = resized(picture, _THUMBNAIL)
    if attention is None:
        return Thumbnails(_data_uri(picture))
    return Thumbnails(_data_uri(picture), _data_uri(draw_attention(picture, attention)), attention.by_occlusion)
