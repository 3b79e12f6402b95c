"""Images for the report, and attention maps drawn over them.

A map's heat, from 0 to 1, shows weight per unit of area, so that a large box does not look important for its size.
"""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fastvqa.report.attention_map import Attention

_THUMBNAIL_SIDE = 224  # pixels
_HEAT_COLOUR = (255, 140, 0)
_OUTLINE_COLOUR = (255, 230, 80)
_MAX_OPACITY = 150  # of the tint, out of 255
# A place is fully hot only if it has at least this many times the density of perfectly even attention.
# Attention that is nearly even therefore looks faint.
_MIN_HOT_DENSITY = 3


class HeatBox(NamedTuple):
    """One rectangle of the attention map that a page lays over an image."""

    corners: list[float]  # left, top, right and bottom, as fractions of the image's sides
    heat: float
    is_salient: bool


class PageImage(NamedTuple):
    """An image in an HTML page, with its attention map if it has one."""

    address: str  # the URI of its file, or a thumbnail as a data URI
    attention: Attention | None

    @property
    def heat_boxes(self) -> list[HeatBox]:
        """The rectangles of the attention map, or an empty list if there is no map."""
        if self.attention is None:
            return []
        boxes = self.attention.boxes.clip(0, 1)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1).clip(1e-4)
        density = self.attention.weights / areas
        heat = (density / max(density.max(), _MIN_HOT_DENSITY)).tolist()
        salient = self.attention.salient_box()
        return [HeatBox(corners, heat[index], index == salient) for index, corners in enumerate(boxes.tolist())]


def resized(image: Image.Image, side: int) -> Image.Image:
    """Return the image scaled so that its longer side has `side` pixels."""
    scale = side / max(image.size)
    width = max(1, round(scale * image.width))
    height = max(1, round(scale * image.height))
    return image.resize((width, height))


def thumbnail_uri(image: Image.Image) -> str:
    """Return a small JPEG copy of the image as a data URI."""
    content = io.BytesIO()
    resized(image, _THUMBNAIL_SIDE).save(content, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def draw_attention(image: Image.Image, attention: Attention) -> Image.Image:
    """Return a grey copy of the image that is tinted by heat, with any salient box outlined and labelled."""
    width, height = image.size
    boxes = (attention.boxes.clip(0, 1) * [width, height, width, height]).round().astype(int).tolist()
    density = np.zeros((height, width))
    for (left, top, right, bottom), weight in zip(boxes, attention.weights.tolist(), strict=True):
        density[top:bottom, left:right] += weight / max(1, (right - left) * (bottom - top))
    heat = density / max(density.max(), _MIN_HOT_DENSITY / density.size)

    grey = ImageOps.grayscale(image).convert("RGB")
    opacity = Image.fromarray((_MAX_OPACITY * heat).round().astype(np.uint8))
    drawn = Image.composite(Image.new("RGB", image.size, _HEAT_COLOUR), grey, opacity)
    salient = attention.salient_box()
    if salient is not None:
        _outline_box(drawn, boxes[salient], label=f"{attention.weights[salient]:.0%}")
    return drawn


def _outline_box(image: Image.Image, box: list[int], label: str) -> None:
    """Draw the box, given in pixels, with the label in its top left corner. An empty box is not drawn."""
    left, top, right, bottom = box
    if left >= right or top >= bottom:
        return
    line_width = max(2, max(image.size) // 200)
    pen = ImageDraw.Draw(image)
    pen.rectangle((left, top, right - 1, bottom - 1), outline=_OUTLINE_COLOUR, width=line_width)
    corner = (left + 2 * line_width, top + line_width)
    font = ImageFont.load_default(8 * line_width)
    _, _, label_right, label_bottom = pen.textbbox(corner, label, font=font)
    pen.rectangle((left, top, label_right + line_width, label_bottom + 2 * line_width), fill=_OUTLINE_COLOUR)
    pen.text(corner, label, fill="black", font=font)
