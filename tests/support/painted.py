"""Synthetic pictures from which a tiny random encoder lets a model learn, so that runs on them can promise a risk."""

import numpy as np
from PIL import Image

from tests.support import tiny

QUESTIONS = "What colour is it?", "Is the top dark?"


def write_source(folder, questions=QUESTIONS, colours=tiny.COLOURS):
    """A tenth of the answers are wrong, so that no confidence is near 1."""
    random = np.random.RandomState(0)
    (folder / "images").mkdir(parents=True)
    for split, count in (("train", 120), ("val", 200), ("test", 20)):
        rows = []
        for number in range(count):
            colour, is_dark = random.randint(3), random.randint(2)
            pixels = random.randint(110, size=(4, 4, 3)) + 140 * np.eye(3, dtype=int)[colour]
            pixels[:2] //= 1 + 2 * is_dark
            name = f"{split}{number}.png"
            Image.fromarray(pixels.astype(np.uint8)).resize((40, 30)).save(folder / "images" / name)
            answers = colours[(colour + (random.rand() < 0.1)) % 3], ["no", "yes"][is_dark ^ (random.rand() < 0.1)]
            rows += [{"image": name, "question": q, "answer": a} for q, a in zip(questions, answers, strict=True)]
        tiny.write_csv(folder / f"{split}.csv", rows)
    return folder
