"""A synthetic VQA task whose language prior misleads, for tests and for trying fastvqa without data.

A scene stands for an image, and holds a few objects. Each object is one region, whose features are the sum of a vector
for its noun, a vector for the value of each of its attributes, and noise. A question asks for one attribute of one
object. In training the answers to each type of question are skewed, so the wording alone gives a good guess.
`test_ood` reverses the skew, and `test_balanced` removes it.

Stored runs refer to this data by name alone, so the random draws and their order must never change.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.dataset import VQADataset
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore


class Attribute(NamedTuple):
    """Something that every object has, and the type of question that asks for it."""

    question_type: str
    wordings: tuple[str, str]  # {} stands for the object's noun
    answer_type: str
    values: tuple[str, ...]  # the answers, from the most frequent in training to the rarest


class Split(NamedTuple):
    """The size and the skew of one split."""

    scenes: int
    skew: float  # how many times as frequent each answer is as the one before it in `Attribute.values`


NAME = "synthetic"
NOUNS = ["ball", "boat", "book", "bottle", "box", "chair", "cup", "hat", "kite", "lamp", "sign", "vase"]
ATTRIBUTES = [
    Attribute(
        question_type="what colour",
        wordings=("what colour is the {}?", "what colour does the {} have?"),
        answer_type="other",
        values=("red", "blue", "green", "yellow", "white", "black"),
    ),
    Attribute(
        question_type="what material",
        wordings=("what material is the {}?", "what material is the {} made of?"),
        answer_type="other",
        values=("wood", "metal", "glass", "paper", "stone"),
    ),
    Attribute(
        question_type="what pattern",
        wordings=("what pattern is on the {}?", "what pattern does the {} show?"),
        answer_type="other",
        values=("plain", "stripes", "dots", "checks"),
    ),
    Attribute(
        question_type="how many",
        wordings=("how many marks are on the {}?", "how many marks has the {}?"),
        answer_type="number",
        values=("2", "1", "3", "4", "0"),
    ),
    Attribute(
        question_type="is the",
        wordings=("is the {} wet?", "is the {} in the picture wet?"),
        answer_type="yes/no",
        values=("yes", "no"),
    ),
]
SPLITS = {
    "train": Split(scenes=1000, skew=0.4),
    "val": Split(scenes=800, skew=0.4),
    "test_id": Split(scenes=1200, skew=0.4),
    "test_ood": Split(scenes=1200, skew=2.5),
    "test_balanced": Split(scenes=1200, skew=1.0),
}
OBJECTS = 6  # in each scene
ASKED = 4  # of those, the first ones get a question each
WIDTH = 192  # of a region's features
# The lengths of the vectors, in standard deviations of the noise.
_NOUN_LENGTH = 10.0
_ATTRIBUTE_LENGTH = 3.2


class _Scenes(NamedTuple):
    """The objects of a split's S scenes. The arrays of integers are indices into the tables above."""

    noun: NDArray[np.int64]  # [S, OBJECTS]
    values: list[NDArray[np.int64]]  # [S, OBJECTS] for each attribute
    asked_attribute: NDArray[np.int64]  # [S, OBJECTS] the one that a question about the object asks for
    wording: NDArray[np.int64]  # [S, OBJECTS] of that question
    features: NDArray[np.float64]  # [S, OBJECTS, WIDTH]


def synthetic_data() -> VQADataset:
    """Generate the task in memory. It is the same on every call."""
    random = np.random.RandomState(0)  # NumPy guarantees that this generator's stream never changes
    # Each noun, and each value of an attribute, gets its own row of an orthonormal basis.
    basis, _ = np.linalg.qr(random.randn(WIDTH, WIDTH))
    row_counts = [len(NOUNS)] + [len(attribute.values) for attribute in ATTRIBUTES]
    noun_vectors, *value_vectors, _ = np.split(basis, np.cumsum(row_counts))

    splits: dict[str, list[Question]] = {}
    images: list[Regions] = []
    for name, split in SPLITS.items():
        scenes = _draw_scenes(random, split, noun_vectors, value_vectors)
        region_order = random.rand(split.scenes, OBJECTS).argsort(1)  # so that a region's position says nothing
        splits[name] = []
        for scene in range(split.scenes):
            key = f"{name}-{scene}"
            images.append(Regions(key, scenes.features[scene, region_order[scene]]))
            splits[name] += [_question(scenes, scene, item, key) for item in range(ASKED)]
    return VQADataset(
        name=NAME,
        path=None,
        fingerprint=NAME,
        sizes={name: len(questions) for name, questions in splits.items()},
        answered=list(splits),
        load={name: Questions.of(questions) for name, questions in splits.items()}.__getitem__,
        openings=sorted(attribute.question_type for attribute in ATTRIBUTES),
        store=FeatureStore.in_memory(images, NAME),
        encoder=EncoderConfig(kind="synthetic", name=NAME),
    )


def _draw_scenes(
    random: np.random.RandomState,
    split: Split,
    noun_vectors: NDArray[np.float64],
    value_vectors: list[NDArray[np.float64]],
) -> _Scenes:
    """Draw the objects of one split. Only the attribute that is asked for is skewed; the others are uniform."""
    shape = (split.scenes, OBJECTS)
    noun = random.rand(split.scenes, len(NOUNS)).argsort(1)[:, :OBJECTS]  # no noun occurs twice in a scene
    asked_attribute = random.randint(len(ATTRIBUTES), size=shape)
    wording = random.randint(2, size=shape)
    features = _NOUN_LENGTH * noun_vectors[noun] + random.randn(*shape, WIDTH)
    values = []
    for attribute, vectors in enumerate(value_vectors):
        skewed = random.choice(len(vectors), size=shape, p=_answer_probabilities(len(vectors), split.skew))
        uniform = random.randint(len(vectors), size=shape)
        value = np.where(asked_attribute == attribute, skewed, uniform)
        features += _ATTRIBUTE_LENGTH * vectors[value]
        values.append(value)
    return _Scenes(noun=noun, values=values, asked_attribute=asked_attribute, wording=wording, features=features)


def _answer_probabilities(count: int, skew: float) -> NDArray[np.float64]:
    """Return the probabilities of `count` answers, in a geometric series. For yes and no, the skew is squared."""
    weights = skew ** np.arange(count) if count > 2 else np.array([1, skew**2])
    return weights / weights.sum()


def _question(scenes: _Scenes, scene: int, item: int, image: str) -> Question:
    """Return the question about object number `item` of a scene, whose key in the store is `image`."""
    asked = scenes.asked_attribute[scene, item]
    attribute = ATTRIBUTES[asked]
    wording = attribute.wordings[scenes.wording[scene, item]]
    return Question(
        id=f"{image}-{item}",
        image=image,
        text=wording.format(NOUNS[scenes.noun[scene, item]]),
        answers=(attribute.values[scenes.values[asked][scene, item]],),
        type=attribute.question_type,
        answer_type=attribute.answer_type,
    )
