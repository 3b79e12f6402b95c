"""Draws a synthetic data set on which to try fastvqa: photos/ and questions.csv, in the current folder.

Each image has one to four shapes of one kind and one colour on a mottled ground, and three questions about them.
"""

import argparse
import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 224  # pixels
CELL = SIDE // 3  # each shape lies in its own cell of a 3 × 3 grid
COLOURS = ("red", "green", "blue", "yellow")
CORNERS = {"circle": 60, "square": 4, "triangle": 3}


def draw(kind: str, colour: str, count: int) -> Image.Image:
    """Return an image of `count` shapes, at random places and angles."""
    blots = random.randint(2, 24)
    ground = Image.frombytes("L", (blots, blots), random.randbytes(blots * blots))
    image = ground.resize((SIDE, SIDE), Image.Resampling.BICUBIC).convert("RGB")
    for cell in random.sample(range(9), count):
        centre = (CELL * (cell % 3 + 0.5), CELL * (cell // 3 + 0.5))
        radius = random.uniform(0.2, 0.5) * CELL
        ImageDraw.Draw(image).regular_polygon((centre, radius), CORNERS[kind], random.uniform(0, 360), fill=colour)
    return image


flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--images", type=int, default=400, help="how many to draw")
options = flags.parse_args()

random.seed(0)
Path("photos").mkdir()  # fails if it exists, as the table does, so that nothing of yours is overwritten
with open("questions.csv", "x", newline="") as file:
    table = csv.writer(file)
    table.writerow(["image", "question", "answer", "split"])
    for number in range(options.images):
        name = f"{number:03}.jpg"
        kind = random.choice(list(CORNERS))
        colour = random.choice(COLOURS)
        count = random.randint(1, 4)
        split = random.choices(["train", "val", "test"], weights=[45, 40, 15])[0]
        draw(kind, colour, count).save(Path("photos", name), quality=90)
        table.writerow([name, "What colour are the shapes?", colour, split])
        table.writerow([name, "Which shape is shown?", kind, split])
        table.writerow([name, "How many shapes are there?", count, split])
print(f"{options.images} synthetic images are in photos/, and their questions in questions.csv")
