"""Compiles a rank's kernels ahead of their first launch, on several cores."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from triton import AsyncCompileMode, knobs
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from tp_plugins.compile_workers import CompileWorkers, Variant
from tp_plugins.launcher import Compiler, Launcher

_MAX_WORKERS = 16
_SWITCH_SECONDS = 0.02  # with a rank's short interval, the threads that load kernels fight over the GIL


class _CompileInWorkers(AsyncCompileMode):
    """A worker compiles each kernel that the cache on disk lacks, and a thread then loads it from there."""

    def __init__(self, threads: ThreadPoolExecutor, workers: CompileWorkers) -> None:
        super().__init__(threads)
        self._workers = workers
        self.failures: list[str] = []

    def describe(self, **arguments: Any) -> None:
        """Triton calls this just before `submit`."""
        self._variant = Variant.from_hook(**arguments)

    def submit(self, key: str, load: Callable[[], Any], *callbacks: Any) -> Any:
        return super().submit(key, functools.partial(self._compile, self._variant, key, load), *callbacks)

    def _compile(self, variant: Variant, key: str, load: Callable[[], Any]) -> Any:
        cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        if not cache.get_group(entry := f"{variant.name}.json"):
            failure = self._workers.compile(variant)
            if not cache.get_group(entry):
                self.failures.append(f"{variant.name}: {failure or 'the result is not in the cache'}")
        kernel = load()  # which compiles it if need be, and so raises a kernel's own errors
        driver.active.launcher_cls(kernel.src, kernel.metadata)  # or Triton 3.6 runs the C compiler at the first launch
        return kernel


@contextlib.contextmanager
def compiling(launcher: Launcher, warn: Callable[[str], None]) -> Iterator[Compiler]:
    """What is launched with the result is compiled by the end of the block."""
    count = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        workers = stack.enter_context(contextlib.closing(CompileWorkers(count)))
        mode = stack.enter_context(_CompileInWorkers(stack.enter_context(ThreadPoolExecutor(count)), workers))
        stack.callback(setattr, knobs.runtime, "jit_cache_hook", knobs.runtime.jit_cache_hook)
        knobs.runtime.jit_cache_hook = mode.describe
        yield replace(Compiler(**launcher.settings()), compile_only=True)
    if mode.failures:
        warn(f"start-up was slow, since compile workers failed on {len(mode.failures)} kernels ({mode.failures[0]})")


def report_compilations(report: Callable[[str], None]) -> None:
    """From now on, pass on the name of each kernel that this process compiles or takes from the cache on disk."""
    knobs.compilation.listener = lambda *, src, **_: report(src.name)
