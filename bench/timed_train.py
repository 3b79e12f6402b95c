"""Runs `python -m fastvqa.train`, and writes the wall time and the CPU time of each of its phases to a JSON file.

    python -P bench/timed_train.py PHASES.json {real,idle} FLAGS...

With `idle`, the training step does nothing. All else runs as usual, including the check of the first batch.

bench/whole_run.py starts this as a script, so that it times whichever fastvqa is on the path. It wraps one function of
fastvqa, the training loop. The other phases end at a line of the log and at the saving of the model.
"""

import json
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

IMPORTING = "starting Python and importing torch"
READING = "reading questions and checking val for leakage"
BUILDING = "loading features, building and checking the step"
STEPS = "steps"
BETWEEN_EPOCHS = "shuffling, val accuracy and checkpoints"
FITTING = "fitting on val"
SCORING = "scoring and report"
PHASES = (IMPORTING, READING, BUILDING, STEPS, BETWEEN_EPOCHS, FITTING, SCORING)


class PhaseClock:
    """Charges all of this process's time to one phase after another. A phase may be entered many times."""

    def __init__(self) -> None:
        self.phase = IMPORTING
        self.seconds: dict[str, dict[str, float]] = {}  # by phase, then "wall" or "cpu"
        self._last_reading = {"wall": time.perf_counter(), "cpu": 0.0}

    def charge(self) -> None:
        """Add the time since the last call to the current phase."""
        reading = {"wall": time.perf_counter(), "cpu": time.process_time()}
        totals = self.seconds.setdefault(self.phase, dict.fromkeys(reading, 0.0))
        for kind, now in reading.items():
            totals[kind] += now - self._last_reading[kind]
        self._last_reading = reading

    def enter(self, phase: str) -> None:
        """End the current phase and start this one."""
        if phase != self.phase:
            self.charge()
            self.phase = phase


class TimedStep:
    """Stands in for the training step: enters the steps' phase, and then calls the real step unless it is idle."""

    def __init__(self, step: Any, clock: PhaseClock, idle: bool) -> None:
        self._step = step
        self._clock = clock
        self._idle = idle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __call__(self, *arguments: Any) -> None:
        """Take one step."""
        self._clock.enter(STEPS)
        if not self._idle:
            self._step(*arguments)


def timed_loop(train: Callable[..., None], clock: PhaseClock, idle: bool) -> Callable[..., None]:
    """Wrap the training loop, so that its steps are timed apart from what it does between epochs."""

    def timed_train(
        step: Any, progress: Any, checkpointer: Any, save_every: float, validate: Callable[[], float], *rest: Any
    ) -> None:
        def timed_validate() -> float:
            clock.enter(BETWEEN_EPOCHS)  # the loop has just waited for the device to finish the epoch
            return validate()

        clock.enter(BETWEEN_EPOCHS)
        train(TimedStep(step, clock, idle), progress, checkpointer, save_every, timed_validate, *rest)
        clock.enter(FITTING)

    return timed_train


def main() -> None:
    """Train with the flags of the command line, and write the phases."""
    output, step_kind, *flags = sys.argv[1:]
    clock = PhaseClock()
    from fastvqa.engine import loop  # only now, since the import is timed

    write_to_log = sys.stderr.write

    def watch_log(text: str) -> int:
        if clock.phase == READING and "training questions," in text:
            clock.enter(BUILDING)
        return write_to_log(text)

    def watch_files(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename" and Path(arguments[1]).name == "model.safetensors":  # it gets its name once it is whole
            clock.enter(SCORING)

    sys.addaudithook(watch_files)
    clock.enter(READING)
    with (
        patch.object(sys, "argv", ["fastvqa.train", *flags]),
        patch.object(sys.stderr, "write", watch_log),
        patch.object(loop, "train", timed_loop(loop.train, clock, idle=step_kind == "idle")),
    ):
        runpy.run_module("fastvqa.train", run_name="__main__")
    clock.charge()
    if unseen := [phase for phase in PHASES if phase not in clock.seconds]:
        sys.exit(f"{__file__} no longer fits fastvqa.train: it did not see the start of {unseen[0]!r}")
    Path(output).write_text(json.dumps({phase: clock.seconds[phase] for phase in PHASES}))


if __name__ == "__main__":
    main()
