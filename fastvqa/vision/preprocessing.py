"""How an image becomes a vision model's input: it is resized to a square, and its colours go through an affine map.

These steps are measured once from the model's image processor in transformers, and kept as plain numbers. So a run can
store and compare them, and can encode images without importing transformers.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastvqa.utils.errors import InputError

_BLACK_RED_GREEN_BLUE = [[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]]


class Preprocessing(NamedTuple):
    """A model's resizing and normalisation. `EncoderConfig.preprocessing` stores the fields under these names.

    A pixel (r, g, b), each from 0 to 1, becomes `black + r * colours[0] + g * colours[1] + b * colours[2]`. That covers
    the usual mean and standard deviation, and also a processor that reorders the channels.
    """

    side: int  # of the square, in pixels
    resample: int  # the resizing filter, as a value of `PIL.Image.Resampling`
    black: list[float]  # [3] the model's input for a black pixel
    colours: list[list[float]]  # [3, 3] what full red, green and blue each add to that

    @classmethod
    def of(cls, processor: Any, name: str) -> Self:
        """Measure what one of transformers' image processors does, by running it on test images.

        Args:
            processor: The image processor.
            name: The model's name, for error messages.

        Raises:
            InputError: If the processor does anything that this class cannot describe.
        """

        def process(pixels: NDArray[np.uint8], **options: bool) -> Tensor:
            return processor(Image.fromarray(pixels), return_tensors="pt", **options)["pixel_values"]

        shape = process(np.zeros((256, 256, 3), np.uint8)).shape
        if shape[:-2] != (1, 3):
            raise InputError(f"--encoder {name} wants an image in pieces, or in its own shape, and not as one square")
        side = shape[-1]

        # The first four pixels give the affine map. The others are random, and check that the map is all there is.
        pixels = np.random.RandomState(0).randint(256, size=(side, side, 3), dtype=np.uint8)
        pixels[0, :4] = _BLACK_RED_GREEN_BLUE
        expected = process(pixels, do_resize=False, do_center_crop=False)  # [1, 3, side, side]
        first_four = expected[0, :, 0, :4].T.double()  # [4, 3]
        black = first_four[0]
        colours = first_four[1:] - black
        resample = getattr(processor, "resample", None)
        if resample is None:
            resample = Image.Resampling.BICUBIC
        measured = cls(
            side=side,
            resample=int(resample),
            black=black.round(decimals=6).tolist(),
            colours=colours.round(decimals=6).tolist(),
        )

        found = measured.normalised(torch.from_numpy(pixels)[None])
        if found.shape != expected.shape or not torch.allclose(found, expected.float(), atol=1e-3):
            raise InputError(f"--encoder {name} does more to an image than resize it and scale its colours")
        return measured

    def resized(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return an RGB image stretched to the square, as bytes [side, side, 3].

        Nothing is cropped, since a question may be about the edge that a centre crop would lose.
        """
        return np.asarray(image.resize((self.side, self.side), Image.Resampling(self.resample)))

    def normalised(self, pixels: Tensor) -> Tensor:
        """Return the model's input [N, 3, side, side] for resized images, given as bytes [N, side, side, 3]."""
        red_green_blue = pixels.permute(3, 0, 1, 2).contiguous() / 255  # [3, N, side, side]
        outputs = []
        for channel, black in enumerate(self.black):
            output: Any = black
            for colour, intensity in zip(self.colours, red_green_blue, strict=True):
                if colour[channel]:  # usually only one colour adds to each channel
                    output = output + colour[channel] * intensity
            outputs.append(output)
        return torch.stack(outputs, 1)


def differing_fields(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Return the fields in which two stored preprocessings differ. A field that either lacks is not compared."""
    shared = [field for field in Preprocessing._fields if field in first and field in second]
    return [field for field in shared if not np.allclose(first[field], second[field], atol=1e-4)]
