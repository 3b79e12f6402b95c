"""Makes Triton's interpreter quicker, and has it check what a GPU would."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests import binder, races


def add_checks():
    """Every launch goes through the real binder, and is watched for races and for accesses out of bounds."""
    run, launch = interpreter.InterpretedFunction.run, interpreter.GridExecutor.__call__
    builder = interpreter.interpreter_builder

    def run_bound(function, *arguments, grid, warmup, **options):
        binder.bind(function, arguments, options)
        run(function, *arguments, grid=grid, warmup=warmup, **options)

    def launch_watched(executor, *arguments, **options):
        builder.watch = races.Watch([*arguments, *options.values()])
        launch(executor, *arguments, **options)
        builder.watch.check_conflicts()

    interpreter.InterpretedFunction.run, interpreter.GridExecutor.__call__ = run_bound, launch_watched
    builder.__class__ = races.WatchingBuilder


def round_to_nearest():
    """Casts to bfloat16 round as on a GPU. The interpreter would cut the low bits off, which doubles their error."""
    builder = interpreter.interpreter_builder
    cast = builder.cast_impl

    def rounding_cast(source, to):
        if (source.dtype.scalar, to.scalar) != (tl.float32, tl.bfloat16):
            return cast(source, to)
        rounded = torch.from_numpy(np.array(source.data, np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    builder.cast_impl = rounding_cast


def speed_up():
    """Takes out two costs that are most of the interpreter's time and change no result."""
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        """The interpreter swaps in its whole language again at each call of a jitted helper, tl.sum included."""
        if function.__module__ in patched:
            return None  # only a launch, whose call is the first, uses the result
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, *arguments, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    # It also repeats all integer arithmetic in 64 bits, for an overflow assertion that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
