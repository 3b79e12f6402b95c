"""Takes two costs out of Triton's interpreter that are most of its time and change no result."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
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
