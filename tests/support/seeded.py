"""Random weights and inputs that follow from their names, so that golden/backbones.json need hold only outputs."""

import math
import zlib

import numpy as np
import torch

from fastvqa.data.batch import Batch

CLASSES = 5


def uniform(name, *shape):
    """From −1 to 1. NumPy promises never to change RandomState's numbers."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)).float()


def weight(name, shape):
    """Matrices keep their input's size, and a norm's gains lie near 1."""
    if len(shape) > 1:
        return uniform(name, *shape) * math.sqrt(3 / math.prod(shape[1:]))
    return 0.3 * uniform(name, *shape) + name.endswith(("weight", "gain"))


def batch(regions, boxes, counts):
    """Three questions of unequal length, about two images."""
    words = torch.tensor([[3, 6, 7, 8, 9, 4], [3, 10, 4, 0, 0, 0], [3, 11, 6, 4, 0, 0]])
    unused = dict.fromkeys(("group", "target", "score"))
    return Batch(words=words, image=torch.tensor([1, 0, 1]), regions=regions, boxes=boxes, counts=counts, **unused)


def region_batch(width):
    counts = torch.tensor([2, 5])
    real = (torch.arange(5) < counts[:, None])[..., None]
    corners = (uniform("boxes", 2, 5, 2, 2) / 2 + 0.5).sort(2).values.flatten(2)
    return batch(uniform("regions", 2, 5, width).relu() * real, corners * real, counts)


def pixel_batch(side):
    return batch(uniform("pixels", 2, 3, side, side), torch.zeros(2, 0, 4), torch.zeros(2, dtype=torch.int64))


def grids(width):
    return [uniform("wide", width, 2, 3), uniform("tall", width, 4, 2)]


def grid_batch(width):
    regions, boxes = torch.zeros(2, 8, width), torch.zeros(2, 8, 4)
    for image, grid in enumerate(grids(width)):
        _, rows, columns = grid.shape
        cells = torch.tensor([[c, r, c + 1, r + 1] for r in range(rows) for c in range(columns)])
        regions[image, : len(cells)] = grid.flatten(1).T
        boxes[image, : len(cells)] = cells / torch.tensor([columns, rows] * 2)
    return batch(regions, boxes, torch.tensor([6, 8]))
