"""Samples and shuffles of questions. Hashes of the groups' names decide them, so they need no seed."""

from collections.abc import Sequence

from fastvqa.data.groups import hash_fractions, split_by_group
from fastvqa.data.question import Question


def sample_groups(questions: Sequence[Question], size: int) -> list[Question]:
    """Return about `size` of the questions, or all if there are fewer. Groups of related questions are taken whole."""
    fraction = min(1, size / len(questions))
    sample, _ = split_by_group(questions, fraction, salt="sample")
    return sample


def with_swapped_images(questions: Sequence[Question]) -> list[Question]:
    """Return the questions, each asked about another question's image. With only one image, return none.

    The images are put in a circle, in which those of one group are neighbours. Each is replaced by the one opposite,
    which so belongs to another group unless one group holds most of the images.
    """
    draws = hash_fractions(questions, "shuffle")
    draw_of = {question.image: draw for question, draw in zip(questions, draws, strict=True)}
    circle = sorted(draw_of, key=lambda image: (draw_of[image], image))
    if len(circle) < 2:
        return []
    half_turn = len(circle) // 2
    opposite = {image: circle[position - half_turn] for position, image in enumerate(circle)}
    return [question._replace(image=opposite[question.image], cluster="") for question in questions]
