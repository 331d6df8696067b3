"""Spares Triton's interpreter work that changes no result, and takes about a third of its time."""

from dataclasses import replace
from functools import cache


@cache
def skip_idle_work():
    from triton.runtime import interpreter

    # It tests every integer sum for overflow, and outside its debug mode discards the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It rewires triton.language for every call of a device function. Once a launch and module is enough.
    rewire, launch, rewired = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def rewire_once(function):
        if function.__module__ not in rewired:
            rewired[function.__module__] = rewire(function)
        return rewired[function.__module__]

    def launch_afresh(*args, **options):
        rewired.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = rewire_once, launch_afresh
