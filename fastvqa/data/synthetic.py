"""A synthetic task with a language prior that misleads.

A scene holds a few objects. Each is one region: the sum of a vector for its noun, one for each of its attributes, and
noise. A question asks for one attribute of one object. In training each type's answers are skewed, so the wording
alone gives a good guess; `test_ood` reverses the skew and `test_balanced` removes it.
"""

import numpy as np

from fastvqa.data.dataset import VQADataset
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.question import Question
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore

NAME = "synthetic"
NOUNS = ["ball", "boat", "book", "bottle", "box", "chair", "cup", "hat", "kite", "lamp", "sign", "vase"]
# The question type, its wordings, the answer type, and the answers from the commonest in training to the rarest.
KINDS = [
    (
        "what colour",
        ("what colour is the {}?", "what colour does the {} have?"),
        "other",
        "red blue green yellow white black",
    ),
    (
        "what material",
        ("what material is the {}?", "what material is the {} made of?"),
        "other",
        "wood metal glass paper stone",
    ),
    (
        "what pattern",
        ("what pattern is on the {}?", "what pattern does the {} show?"),
        "other",
        "plain stripes dots checks",
    ),
    ("how many", ("how many marks are on the {}?", "how many marks has the {}?"), "number", "2 1 3 4 0"),
    ("is the", ("is the {} wet?", "is the {} in the picture wet?"), "yes/no", "yes no"),
]
# Scenes in each split, and the factor by which each answer is rarer than the one before it.
SPLITS = {
    "train": (1000, 0.4),
    "val": (800, 0.4),
    "test_id": (1200, 0.4),
    "test_ood": (1200, 2.5),
    "test_balanced": (1200, 1.0),
}
OBJECTS, ASKED, WIDTH = 6, 4, 192
_NOUN_LENGTH, _ATTRIBUTE_LENGTH = 10.0, 3.2  # in standard deviations of the noise


def synthetic_data() -> VQADataset:
    random = np.random.RandomState(0)  # NumPy promises that this generator's stream never changes
    answers = [kind[3].split() for kind in KINDS]
    basis = np.linalg.qr(random.randn(WIDTH, WIDTH))[0]
    nouns, *attributes, _ = np.split(basis, np.cumsum([len(NOUNS), *map(len, answers)]))
    splits: dict[str, list[Question]] = {}
    images: list[Regions] = []
    for name, (scenes, ratio) in SPLITS.items():
        noun = random.rand(scenes, len(NOUNS)).argsort(1)[:, :OBJECTS]
        asked = random.randint(len(KINDS), size=(scenes, OBJECTS))
        wording = random.randint(2, size=(scenes, OBJECTS))
        features = _NOUN_LENGTH * nouns[noun] + random.randn(scenes, OBJECTS, WIDTH)
        values = []
        for index, vectors in enumerate(attributes):
            skew = ratio ** np.arange(len(vectors)) if len(vectors) > 2 else np.array([1, ratio**2])
            skewed = random.choice(len(vectors), size=noun.shape, p=skew / skew.sum())
            values.append(np.where(asked == index, skewed, random.randint(len(vectors), size=noun.shape)))
            features += _ATTRIBUTE_LENGTH * vectors[values[-1]]
        places = random.rand(scenes, OBJECTS).argsort(1)  # so that a region's place says nothing
        splits[name] = []
        for scene in range(scenes):
            key = f"{name}-{scene}"
            images.append(Regions(key, features[scene, places[scene]]))
            for item in range(ASKED):
                index = asked[scene, item]
                kind, wordings, answer_type, _ = KINDS[index]
                text = wordings[wording[scene, item]].format(NOUNS[noun[scene, item]])
                answer = answers[index][values[index][scene, item]]
                splits[name].append(Question(f"{key}-{item}", key, text, (answer,), kind, answer_type))
    return VQADataset(
        name=NAME,
        path=None,
        fingerprint=NAME,
        sizes={name: len(questions) for name, questions in splits.items()},
        answered=list(splits),
        load=splits.__getitem__,
        openings=sorted(kind[0] for kind in KINDS),
        store=FeatureStore.in_memory(images, NAME),
        encoder=EncoderConfig(kind="synthetic", name=NAME),
    )
