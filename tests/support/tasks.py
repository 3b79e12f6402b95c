"""Data sets on which calibration and the retrieval head are tested."""

import json

import numpy as np
from PIL import Image

from tests.support import shared, tiny

QUICK = {"width": 16, "word_width": 8, "batch_size": 64, "lr": 0.02, "precision": "fp32", "device": "cpu"}


def prepared(folder, splits, features=None):
    """`splits` holds rows of a question, an answer and, with `features`, an image."""
    (folder / "features").mkdir(parents=True)
    for name, array in (features or {}).items():
        np.save(folder / "features" / f"{name}.npy", np.float32(array))
    for name, rows in splits.items():
        tiny.write_csv(
            folder / f"{name}.csv", [dict(zip(("question", "answer", "image"), r, strict=False)) for r in rows]
        )
    tiny.prepare(
        folder, *(["--features", folder / "features"] if features else ["--no-images"]), "--out", folder / "data"
    )
    return folder / "data"


def yes_or_no(folder, sizes, yes, signal, flipped=0.0, val_signal=None):
    """One question about pictures whose first feature leans towards the answer."""
    random, splits, features = np.random.default_rng(0), {}, {}
    for name, size in sizes.items():
        truth = random.random(size) < yes
        regions = random.normal(size=(size, 1, 8))
        regions[:, 0, 0] += (val_signal if name == "val" and val_signal else signal) * (2 * truth - 1)
        features |= {f"{name}{row}": regions[row] for row in range(size)}
        labels = truth ^ (random.random(size) < flipped)
        splits[name] = [("Is it broken?", "yes" if label else "no", f"{name}{row}") for row, label in enumerate(labels)]
    return prepared(folder, splits, features)


def vqa_rad(folder, images):
    """Its first `images` pictures as thumbnails, with every fifth one for test."""
    source = shared("data/vqa-rad")
    rows = json.loads((source / "VQA_RAD Dataset Public.json").read_text())
    names, features, splits = sorted({row["image_name"] for row in rows})[:images], {}, {"train": [], "test": []}
    for index, name in enumerate(names):
        with Image.open(source / "images" / name) as image:
            image.draft("L", (8, 8))
            features[f"p{index}"] = np.asarray(image.convert("L").resize((8, 8))).reshape(1, 64) / 128 - 1
        asked = [(row["question"], row["answer"], f"p{index}") for row in rows if row["image_name"] == name]
        splits["train" if index % 5 else "test"] += asked
    return prepared(folder, splits, features)
