"""What fastvqa prints, and how a command ends.

Results go to standard output. Everything else goes to the logger named "fastvqa", which writes to standard error
unless the program replaces its handler. Under torchrun only rank 0 prints.
"""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple, NoReturn

import regex
import rich.table
import torch
from rich import box
from rich.console import Console
from rich.text import Text

from fastvqa.utils.errors import FileError, InputError, Stopped
from fastvqa_kernels import BackendError

# Control characters other than the newline, and lone surrogates.
_UNPRINTABLE = regex.compile(r"[[\p{Cc}\p{Cs}]--\n]", regex.VERSION1)
_UNLIMITED_WIDTH = 10_000


class _StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, which notebooks and tests replace."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _new_logger() -> logging.Logger:
    """Return fastvqa's logger, with defaults for whatever the program has not configured."""
    logger = logging.getLogger("fastvqa")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.propagate = False  # or a handler of the root logger would print each message again
    return logger


_logger = _new_logger()


def is_rank0() -> bool:
    """Return whether this is the only process, or torchrun's first. It needs no process group."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey as commands, since `text` may come from a user's file."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def log(text: str) -> None:
    """Log a message about the work, at the level INFO."""
    if is_rank0():
        _logger.info(printable(text))


def warn(text: str) -> None:
    """Log at the level WARNING: something that limits how far a result can be trusted, or a slower fallback."""
    if is_rank0():
        _logger.warning(printable(text))


def show(text: str) -> None:
    """Print a command's result to standard output."""
    if is_rank0():
        print(printable(text))


class Table(NamedTuple):
    """Rows of text under a header. `str` lays them out for a terminal, and never truncates a cell."""

    header: Sequence[str]
    lines: Sequence[Sequence[str]]
    labels: int = 1  # the number of leading columns that hold names; the others hold figures, aligned right

    def __str__(self) -> str:
        table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(self.header):
            is_label = index < self.labels
            table.add_column(Text(printable(name)), justify="left" if is_label else "right")
        for line in self.lines:
            cells = [Text(printable(cell)) for cell in line]
            table.add_row(*cells)
        console = Console(width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(table)
        return capture.get().removesuffix("\n")


def run_command(main: Callable[[], None], memory_advice: str = "") -> None:
    """Run a command, and exit with a one-line message on any error that the user can put right.

    Any other error is a fault of fastvqa, and keeps its traceback.

    Args:
        main: The command.
        memory_advice: What to tell the user if the command runs out of memory.
    """
    gc.freeze()  # or each full collection would walk through all that importing torch made, a tenth of a second
    signal.signal(signal.SIGTERM, _raise_stopped)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # a command owns its process, unlike a library call
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not lose the table
    try:
        main()
    except KeyboardInterrupt as stop:
        log(str(stop) or "stopped")
        signal_number = getattr(stop, "signal", signal.SIGINT)
        sys.exit(128 + signal_number)  # the shell's convention
    except Exception as error:
        message = _message_for_user(error, memory_advice)
        if message is None:
            raise
        sys.exit(f"error: {printable(message)}")


def _raise_stopped(signal_number: int, frame: FrameType | None) -> NoReturn:
    raise Stopped(signal_number)


def _message_for_user(error: Exception, memory_advice: str) -> str | None:
    """Return what to tell the user about `error`, or None if it is not theirs to put right."""
    if isinstance(error, InputError | BackendError):
        return str(error)
    if isinstance(error, OSError):
        return str(FileError.of(error))
    is_out_of_cpu_memory = "can't allocate memory" in str(error)  # torch raises a plain RuntimeError for that
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or is_out_of_cpu_memory:
        return f"out of memory. {memory_advice}".strip()
    return None
