"""How an encoder wants its pictures: the side of a square, a filter, and what each colour becomes."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastvqa.utils.errors import InputError


class Preprocessing(NamedTuple):
    """Plain numbers, which a record can hold and compare."""

    side: int
    resample: int  # Pillow's number for the filter
    black: list[float]  # what the model sees of a black pixel
    colours: list[list[float]]  # what full red, green and blue each add to that

    @classmethod
    def of(cls, processor: Any, name: str) -> Self:
        """Measures what one of transformers' image processors does."""

        def processed(pixels: NDArray[np.uint8], **options: bool) -> Tensor:
            return processor(Image.fromarray(pixels), return_tensors="pt", **options)["pixel_values"]

        shape = processed(np.zeros((256, 256, 3), np.uint8)).shape
        if shape[:-2] != (1, 3):
            raise InputError(f"--encoder {name} wants a picture in pieces, or in its own shape, and not as one square")
        pixels = np.random.RandomState(0).randint(256, size=(shape[-1], shape[-1], 3), dtype=np.uint8)
        pixels[0, :4] = 255 * np.eye(4, 3, -1)  # black, red, green and blue
        expected = processed(pixels, do_resize=False, do_center_crop=False)
        black, *pure = expected[0, :, 0, :4].T.double()
        resample = getattr(processor, "resample", None)
        found = cls(
            side=shape[-1],
            resample=int(Image.Resampling.BICUBIC if resample is None else resample),
            black=black.round(decimals=6).tolist(),
            colours=(torch.stack(pure) - black).round(decimals=6).tolist(),
        )
        ours = found.normalised(torch.from_numpy(pixels)[None])
        if ours.shape != expected.shape or not torch.allclose(ours, expected.float(), atol=1e-3):
            raise InputError(f"--encoder {name} does more to a picture than resize it and scale its colours")
        return found

    def resized(self, image: Image.Image) -> NDArray[np.uint8]:
        """The whole picture is kept: a question may be about the edge that a centre crop would lose."""
        return np.asarray(image.resize((self.side, self.side), Image.Resampling(self.resample)))

    def normalised(self, pixels: Tensor) -> Tensor:
        """From bytes [N, side, side, 3] to the model's input [N, 3, side, side]."""
        channels = pixels.permute(3, 0, 1, 2).contiguous() / 255
        outputs = [
            sum((weight * channel for weight, channel in zip(weights, channels, strict=True) if weight), start=black)
            for black, *weights in zip(self.black, *self.colours, strict=True)
        ]
        return torch.stack(outputs, 1)


def differing_fields(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """The fields in which two stored preprocessings differ. One that either record lacks is not compared."""
    shared = (field for field in Preprocessing._fields if field in ours and field in theirs)
    return [field for field in shared if not np.allclose(ours[field], theirs[field], atol=1e-4)]
