"""A user's own backbone, as docs/how-to/extend.md shows it."""

from torch import nn

from fastvqa.models import Backbone


class MeanOfEverything(Backbone):
    def __init__(self, spec):
        super().__init__(spec)
        self.width = spec.settings.width
        self.words = nn.EmbeddingBag(self.vocabulary_size, self.width, padding_idx=0)
        self.regions = nn.Linear(spec.region_width, self.width)

    def forward(self, batch):
        images = self.regions(batch.regions.sum(1) / batch.counts[:, None])
        return self.words(batch.words) * images[batch.image]
