"""ViLT (Kim, Son and Kim 2021): one transformer, from transformers, over a question's tokens and an image's patches.

Images keep their aspect ratio. To fit them into one tensor, each is put in the top left corner of a square canvas.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastvqa.data.batch import Batch
from fastvqa.models.base import Spec
from fastvqa.models.options import zoo_options
from fastvqa.models.positions import interpolate_positions
from fastvqa.models.zoo.output_cache import Tower
from fastvqa.models.zoo.pretrained import Pretrained
from fastvqa.utils import hub


class Vilt(Pretrained):
    """Returns the output of ViLT's pooler. Stored runs without `keep_aspect` stretch each image to a square."""

    options = zoo_options("keep_aspect")
    reads_pixels = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width = self.config.hidden_size
        self.processor = hub.load("AutoImageProcessor", self.origin)

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        """Return canvases [U, 4, side, side]: three channels of colour, and a fourth that is 1 where the image lies."""
        if self.spec.settings.keep_aspect:
            side = self.processor.size["shortest_edge"] * 1333 // 800  # the processor's limit on the longer edge
            sizes = [self._fitted_size(image, side) for image in images]
        else:
            side = self.config.image_size
            sizes = [(side, side)] * len(images)
        canvases = torch.zeros(len(images), 4, side, side)
        for canvas, image, (width, height) in zip(canvases, images, sizes, strict=True):
            resized = image.resize((width, height), Image.Resampling.BICUBIC)
            canvas[:3, :height, :width] = self.processor(resized, do_resize=False, return_tensors="pt").pixel_values[0]
            canvas[3, :height, :width] = 1
        return canvases

    def _fitted_size(self, image: Image.Image, max_side: int) -> tuple[int, int]:
        """Return the width and height that the processor would choose, except that a thin strip keeps one patch."""
        scale = min(self.processor.size["shortest_edge"] / min(image.size), max_side / max(image.size))
        step = self.processor.size_divisor

        def fit(length: int) -> int:
            steps = int(length * scale + 0.5) // step
            return max(steps, 1) * step

        return fit(image.width), fit(image.height)

    def towers(self) -> list[Tower]:
        """Offer the whole model's output for caching."""
        return [Tower(self.pooled)]

    def forward(self, batch: Batch) -> Tensor:
        """Encode each question with its image, as [B, width]."""
        return self.tower_outputs(batch)

    def pooled(self, batch: Batch) -> Tensor:
        """Run the pretrained model, and return the output of its pooler."""
        sequences = self._embed_images(batch.regions)
        image_embeds = pad_sequence(sequences, batch_first=True).index_select(0, batch.image)
        image_embeds = self.model.embeddings.dropout(image_embeds)
        mask = pad_sequence([batch.words.new_ones(len(sequence)) for sequence in sequences], batch_first=True)
        output = self.model(**self.text_inputs(batch), image_embeds=image_embeds, pixel_mask=mask[batch.image])
        return output.pooler_output

    def _embed_images(self, canvases: Tensor) -> list[Tensor]:
        """Return each image's class token and patches with their positions added, as [1 + its patches, width].

        The model's own code for this shuffles the patches at random, even in evaluation, and would embed an image
        again for each of its questions.
        """
        embeddings = self.model.embeddings
        positions = embeddings.position_embeddings[0]
        class_token = embeddings.cls_token[0] + positions[:1]
        patch_positions = positions[1:]

        patch_side = self.config.patch_size
        is_covered = canvases[:, 3, ::patch_side, ::patch_side] > 0  # [U, rows, columns] of the canvas's patches
        rows_and_columns = torch.stack([is_covered[:, :, 0].sum(1), is_covered[:, 0].sum(1)], 1).tolist()
        grids = embeddings.patch_embeddings(canvases[:, :3])
        sequences = []
        for grid, (rows, columns) in zip(grids, rows_and_columns, strict=True):
            resized = interpolate_positions(patch_positions, rows, columns, mode="bilinear", align_corners=True)
            patches = grid[:, :rows, :columns].flatten(1).T
            sequences.append(torch.cat([class_token, patches + resized]))
        return sequences

    def save(self, folder: Path) -> None:
        """Write the configuration, the tokenizer and the image processor."""
        super().save(folder)
        self.processor.save_pretrained(folder)
