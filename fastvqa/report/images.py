"""Pictures, and maps of where a model looked in them."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fastvqa.runs.attention import Attention

_THUMBNAIL = 224  # pixels a side
_HEAT, _OUTLINE = (255, 140, 0), (255, 230, 80)
_EVEN = 3  # times the even density is the least that is fully hot, so that attention that is nearly even looks so
_STANDS_OUT = 1.25  # times the mean weight


class Shown(NamedTuple):
    """A picture in a page."""

    address: str  # of its file, or a small copy as a data URI
    attention: Attention | None

    @property
    def boxes(self) -> list[tuple[list[float], float, bool]]:
        """For the map over it: each box's corners, its heat from 0 to 1, and whether it stands out."""
        if self.attention is None:
            return []
        boxes, weights = self.attention.boxes.clip(0, 1), self.attention.weights
        density = weights / (boxes[:, 2:] - boxes[:, :2]).prod(1).clip(1e-4)
        best = _standing_out(weights)
        pairs = zip(boxes.tolist(), (density / max(density.max(), _EVEN)).tolist(), strict=True)
        return [(box, heat, index == best) for index, (box, heat) in enumerate(pairs)]


def _standing_out(weights: np.ndarray) -> int | None:
    return int(weights.argmax()) if weights.max() > _STANDS_OUT * weights.mean() else None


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
    heat = density / max(density.max(), _EVEN / density.size)
    grey = ImageOps.grayscale(picture).convert("RGB")
    mask = Image.fromarray((150 * heat).round().astype(np.uint8))
    drawn = Image.composite(Image.new("RGB", picture.size, _HEAT), grey, mask)
    best = _standing_out(attention.weights)
    left, top, right, bottom = boxes[best or 0]
    if best is not None and left < right and top < bottom:
        pen, line = ImageDraw.Draw(drawn), max(2, max(picture.size) // 200)
        pen.rectangle((left, top, right - 1, bottom - 1), outline=_OUTLINE, width=line)
        label, font = f"{attention.weights[best]:.0%}", ImageFont.load_default(7 * line)
        pen.text((left + 2 * line, top + line), label, _OUTLINE, font, stroke_width=line // 2 + 1, stroke_fill="black")
    return drawn


def small_copy(picture: Image.Image) -> str:
    """As a data URI."""
    content = io.BytesIO()
    resized(picture, _THUMBNAIL).save(content, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
