"""A small synthetic data set as a user would hold it, and the commands run in this process."""

import csv
import json
from itertools import pairwise

import numpy as np

from fastvqa import prepare as prepare_command
from fastvqa import train as train_command
from fastvqa.engine.plugins import ROLES, used_settings

COLOURS, SHAPES = ["red", "green", "blue"], ["ball", "cube"]
SMALL = ["--width", "16", "--word-width", "8", "--epochs", "2", "--batch-size", "16", "--precision", "fp32"]
NO_DROPOUT = [
    word for part in ("attention", "classifier", "feature", "question") for word in (f"--{part}-dropout", "0")
]
STEADY = [*NO_DROPOUT, "--noise-std", "0"]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_source(folder):
    """Images have two to five regions. The splits have 61, 25 and 27 questions, which two processes cannot halve."""
    random = np.random.RandomState(0)
    (folder / "features").mkdir(parents=True)
    for split, count in (("train", 61), ("val", 25), ("test", 27)):
        rows = []
        for image in range(-(-count // 2)):
            name, colour, shape = f"{split}{image}", random.randint(3), random.randint(2)
            features = 0.3 * random.randn(random.randint(2, 6), 8)
            features[:, [colour, 3 + shape]] += 2
            np.save(folder / "features" / f"{name}.npy", features.astype(np.float32))
            for text, answer, kind in (
                ("What colour is it?", COLOURS[colour], "colour"),
                ("Which shape?", SHAPES[shape], "shape"),
            ):
                rows.append({"question_id": f"{name}-{kind}", "image": name, "question": text, "answer": answer})
                rows[-1] |= {"question_type": kind, "answer_type": kind}
        write_csv(folder / f"{split}.csv", rows[:count])
    return folder


def prepare(*arguments):
    prepare_command.main([str(argument) for argument in arguments])


def usable(pairs, flags):
    """Those flags of `pairs`, with their values, that the method and the backbone named in `flags` take."""
    used = used_settings({role: value for role in ROLES for name, value in pairwise(flags) if name == f"--{role}"})
    kept = [pair for pair in zip(pairs[::2], pairs[1::2], strict=True) if pair[0][2:].replace("-", "_") in used]
    return [word for pair in kept for word in pair]


def train(data, out, *flags):
    flags = [str(argument) for argument in flags]
    train_command.main(["--data", str(data), "--out", str(out), "--device", "cpu", *usable(SMALL, flags), *flags])
    return json.loads((out / "metrics.json").read_text())


def printed_json(command, capsys, *arguments):
    capsys.readouterr()
    command.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
