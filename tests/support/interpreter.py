"""Importing this spares Triton's interpreter the work that it repeats or throws away. No result changes."""

import dataclasses

from triton.runtime import interpreter

_patch_lang, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched_modules = set()


def _patch_once(function):
    """Triton scans and patches its whole language again at each call of a device function."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        return _patch_lang(function)


def _launch_unpatched(self, *arguments, **named):
    _patched_modules.clear()  # each launch undoes its patches when it ends
    return _launch(self, *arguments, **named)


interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_unpatched
# It repeats all integer arithmetic in 64 bits, for an assertion that it makes only with `debug`.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=_builder.options.debug)
