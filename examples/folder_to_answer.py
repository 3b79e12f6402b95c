"""From a folder of images and questions to a calibrated answer.

    python examples/folder_to_answer.py FOLDER IMAGE "What colour is the bus?"

FOLDER holds the images and the files of questions, such as train.csv and val.csv with the columns image, question
and answer. The first call encodes the images and trains. Later ones reuse data/NAME and runs/NAME.
"""

import argparse
from pathlib import Path

from fastvqa import Predictor, api

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
flags.add_argument("folder", type=Path)
flags.add_argument("image", type=Path)
flags.add_argument("question")
flags.add_argument("--encoder", help="a transformers vision model, in the place of the default one")
options = flags.parse_args()

name = options.folder.resolve().name
data = Path("data", name)
run = Path("runs", name)
if not data.exists():
    api.prepare(options.folder, images=options.folder, encoder=options.encoder, out=data)
print(api.train(data, run, resume=True))

answer = Predictor(run).ask(options.question, options.image, risk=0.2)
if answer.abstained:
    print(f"No answer within a risk of 20%. The best guess is {answer.top[0][0]!r}, at {answer.confidence:.2f}.")
else:
    print(f"{answer.answer!r}, at a confidence of {answer.confidence:.2f}.")
