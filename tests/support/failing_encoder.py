"""`prepare` under torchrun, whose encoder fails in one process. It takes a rank, the name of an error and flags."""

import builtins
import os
import sys

from fastvqa import prepare
from fastvqa.utils.console import run_command
from fastvqa.vision.encoder import Encoder

if __name__ == "__main__":
    rank, error, *flags = sys.argv[1:]

    def fail(*_):
        raise getattr(builtins, error)("the encoder broke")

    if os.environ["RANK"] == rank:
        Encoder.features = fail
    run_command(lambda: prepare.main(flags))
