"""Each command from start to end in a process of its own, on a small and a large synthetic input.

The encoder is a tiny one, so that these show all that surrounds it; test_encoder.py times a real one.

Each command starts once, and `--checkout DIR` times another checkout's. `train` fits a retrieval head to all the
questions, so that part grows with them. Beside the manual's figures, these are seconds on two AVX-512 cores:

    questions   predict, a split   predict, one question   export, with ONNX
        1,000                1.5                     1.3                 9.2
       50,000                3.1                     1.3                 9.1
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

IMAGES = {"small": 200, "large": 10_000}  # with five questions each
COMMANDS = {
    "prepare": "questions.csv --images images --encoder encoder --out data",
    "train": "--data data --preset small --epochs 2 --out run",
    "evaluate": "run",
    "calibrate": "run --out calibrated",
    "predict, a split": "run --split train --out answers.csv",
    "predict, a file": "run --questions questions.csv --images images --out file-answers.csv",
    "predict, one question": "run --image images/0.jpg --question w1",
    "export": "run --out exported",
    "export, with ONNX": "run --out exported-onnx --onnx",
}


def write_table(folder, images):
    """Write five questions for each image, with one answer each, as questions.csv."""
    random = np.random.RandomState(0)
    words = random.zipf(1.3, (5 * images, 6)) % 8000
    answers = random.zipf(1.4, 5 * images) % 3000
    with (folder / "questions.csv").open("w") as file:
        file.write("question_id,image,question,answer\n")
        for number, (row, answer) in enumerate(zip(words, answers, strict=True)):
            file.write(f"{number},{number // 5},{' '.join(f'w{word}' for word in row.tolist())}?,a{answer}\n")


@pytest.fixture(scope="module", params=IMAGES)
def folder(request, tmp_path_factory):
    """Yield a folder with synthetic questions, their images and a tiny encoder."""
    folder = tmp_path_factory.mktemp(request.param, numbered=False)
    random = np.random.RandomState(0)
    write_table(folder, IMAGES[request.param])
    (folder / "images").mkdir()
    for number in range(IMAGES[request.param]):
        Image.fromarray(random.randint(256, size=(48, 64, 3), dtype=np.uint8)).save(folder / f"images/{number}.jpg")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 64}
    transformers.ViTModel(transformers.ViTConfig(image_size=48, **sizes)).save_pretrained(folder / "encoder")
    transformers.ViTImageProcessor(size={"height": 48, "width": 48}).save_pretrained(folder / "encoder")
    yield folder
    shutil.rmtree(folder)


def run(name, folder, checkout):
    """Run one of COMMANDS in `folder`, with the code of `checkout`."""
    command = [sys.executable, "-m", f"fastvqa.{name.split(',')[0]}", *COMMANDS[name].split()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "kernels")])}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_command(benchmark, request, folder, name):
    checkout = request.config.getoption("--checkout", Path(__file__).parents[1]).resolve()
    for earlier, output in {"prepare": "data", "train": "run"}.items():
        if name == earlier:
            break
        if not (folder / output).exists():  # when this command is timed alone
            run(earlier, folder, checkout)
    benchmark.group = f"commands, {folder.name}"
    benchmark.pedantic(run, (name, folder, checkout))
