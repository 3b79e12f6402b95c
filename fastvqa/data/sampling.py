"""Samples and shuffles of questions. Hashes of the groups' names decide them, so they need no seed."""

import numpy as np

from fastvqa.data.columns import Column
from fastvqa.data.groups import hash_fractions, split_by_group
from fastvqa.data.questions import Questions


def sample_groups(questions: Questions, size: int) -> Questions:
    """Return about `size` of the questions, or all if there are fewer. Groups of related questions are taken whole."""
    fraction = min(1, size / len(questions))
    sample, _ = split_by_group(questions, fraction, salt="sample")
    return sample


def with_swapped_images(questions: Questions) -> Questions:
    """Return the questions, each asked about another question's image. With only one image, return none.

    The images are put in a circle, in which those of one group are neighbours. Each is replaced by the one opposite,
    which so belongs to another group unless one group holds most of the images.
    """
    images = questions.image.compact()
    if len(images.values) < 2:
        return questions[:0]
    last_rows = np.zeros(len(images.values), np.int64)
    np.maximum.at(last_rows, images.codes, np.arange(len(questions)))
    draws = hash_fractions(questions[last_rows], "shuffle").tolist()
    circle = np.array(sorted(range(len(draws)), key=lambda code: (draws[code], images.values[code])))
    opposite = np.empty(len(circle), np.int32)
    opposite[circle] = np.roll(circle, len(circle) // 2)
    swapped = Column(images.values, opposite[images.codes])
    return questions.replace(image=swapped, cluster=Column.repeat("", len(questions)))
