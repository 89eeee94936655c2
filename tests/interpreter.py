"""Importing this spares Triton's interpreter two kinds of work that change no result.

They are over half of its time. If Triton renames what is used here, the tests only become slower.
"""

import dataclasses
import os
from contextlib import suppress


def _skip_overflow_checks(interpreter):
    """Outside debug mode, it computes them and drops the outcome."""
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_language_once_a_launch(interpreter):
    """It patches ``triton.language`` anew for each call of a ``@triton.jit`` helper."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


if os.environ.get("TRITON_INTERPRET") == "1":
    with suppress(ImportError, AttributeError):
        from triton.runtime import interpreter

        _skip_overflow_checks(interpreter)
        _patch_language_once_a_launch(interpreter)
