"""`python bench/encoding_loop.py`: what `prepare` spends on images beside the model, and what a busy machine costs it.

Without arguments, the model takes no time and the images are small and synthetic. That shows the rate at which the
host would hold back a GPU. With `--busy IMAGES`, the default encoder reads real images, alone and beside other work.

Each figure is taken inside `api.prepare`, from the first image written to the last. To measure another checkout, such
as that of commit b6dc066, put it and its kernels/ on PYTHONPATH.
"""

import argparse
import importlib
import importlib.util
import io
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

from fastvqa import api

SIDE = 48  # of the model's square; the synthetic images are 64 × 48
FEATURES = 9, 1536  # regions and width, as the default encoder gives them
ROUNDS = 3
IS_RELEASED = (
    importlib.util.find_spec("fastvqa.data.encoder") is not None
)  # b6dc066 keeps these classes in other modules
encoders = importlib.import_module("fastvqa.data.encoder" if IS_RELEASED else "fastvqa.vision.encoder")
writers = importlib.import_module("fastvqa.data.store" if IS_RELEASED else "fastvqa.data.store_writer")


class Seconds(NamedTuple):
    """Wall time, and the CPU time of all the process's threads."""

    wall: float
    cpu: float


class LastImageWrittenError(Exception):
    """Ends `prepare`, whose later phases are not measured here."""


def seconds_per_image(images: list[Path], **options: Any) -> Seconds:
    """Run `prepare` on some images of one folder, and return the time from one written image to the next."""
    add = writers.StoreWriter.add
    times = []

    def timed_add(*arguments: Any) -> None:
        add(*arguments)
        times.append(Seconds(time.perf_counter(), time.process_time()))
        if len(times) == len(images):
            raise LastImageWrittenError

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(writers.StoreWriter, "add", timed_add):
        table = Path(scratch, "questions.csv")
        table.write_text("image,question,answer\n" + "".join(f"{image.name},What is it?,this\n" for image in images))
        with suppress(LastImageWrittenError), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            api.prepare(table, images=images[0].parent, out=Path(scratch, "data"), device="cpu", **options)
    assert len(times) == len(images)
    return Seconds(*(np.subtract(times[-1], times[0]) / (len(images) - 1)))


@contextmanager
def instant_model(decodes: bool, in_batches: bool) -> Iterator[None]:
    """Make the model take no time, and the decoding too unless `decodes`. `in_batches` takes a GPU's loop."""
    features = torch.randn(FEATURES)
    square = np.zeros((SIDE, SIDE, 3), np.uint8)
    construct = encoders.Encoder.__init__

    def construct_for_batches(encoder: Any, *arguments: Any) -> None:
        construct(encoder, *arguments)
        encoder.model.cpu_batch_size = encoders._GPU_BATCH_SIZE

    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        replace(encoders.Encoder, "features", lambda _, pixels: features.expand(len(pixels), *FEATURES))
        if not decodes:
            replace(encoders.Encoder, "decode", lambda *_: (square, (64, 48)))
        if in_batches and IS_RELEASED:
            replace(encoders.Encoder, "__init__", construct_for_batches)
        elif in_batches:
            batch_size = encoders._LARGE_GPU_BATCH_SIZE
            loop = partial(encoders.encode_in_batches, device=torch.device("cpu"), batch_size=batch_size)
            replace(encoders, "encode_on_each_core", loop)
        yield


def write_inputs(folder: Path, count: int) -> list[Path]:
    """Write a tiny encoder and `count` synthetic JPEG files into `folder`, and return the files."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 64}
    transformers.ViTModel(transformers.ViTConfig(image_size=SIDE, **sizes)).save_pretrained(folder / "encoder")
    transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE}).save_pretrained(folder / "encoder")
    (folder / "images").mkdir()
    images = [folder / f"images/{number}.jpg" for number in range(count)]
    random = np.random.RandomState(0)
    for image in images:
        Image.fromarray(random.randint(256, size=(48, 64, 3), dtype=np.uint8)).save(image)
    return images


def print_rates(count: int) -> None:
    """Print the images a second that each loop passes with a model that takes no time."""
    with tempfile.TemporaryDirectory() as scratch:
        images = write_inputs(Path(scratch), count)
        for loop, in_batches in {"A GPU's loop": True, "A CPU's loop": False}.items():
            for decoding, decodes in {"beside decoding": False, "with decoding": True}.items():
                with instant_model(decodes, in_batches):
                    rounds = [seconds_per_image(images, encoder=f"{scratch}/encoder") for _ in range(ROUNDS)]
                wall, cpu = map(statistics.median, zip(*rounds, strict=True))
                print(f"{loop}, {decoding}: {1 / wall:,.0f} images a second, {cpu * 1e6:.0f} µs of CPU time for each")


@contextmanager
def other_work(processes: int) -> Iterator[None]:
    """Keep so many other processes spinning."""
    with ExitStack() as stack:
        for _ in range(processes):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def print_cost_of_other_work(folder: Path, count: int) -> None:
    """Print the default encoder's time for an image, alone and beside a spinning process for each of its threads."""
    images = sorted(folder.iterdir())[:count]
    for processes in (0, torch.get_num_threads()):
        with other_work(processes):
            wall, cpu = seconds_per_image(images)
        print(f"Beside {processes} busy processes: {wall * 1e3:.1f} ms an image, and {cpu * 1e3:.1f} ms of CPU time")


def main() -> None:
    """Run one of the two benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", type=Path, metavar="IMAGES", help="a folder of real images")
    parser.add_argument("--count", type=int, help="how many images (default: 10,000, or 100 with --busy)")
    arguments = parser.parse_args()
    print(f"{torch.get_num_threads()} threads")
    if arguments.busy:
        print_cost_of_other_work(arguments.busy, arguments.count or 100)
    else:
        print_rates(arguments.count or 10_000)


if __name__ == "__main__":
    main()
