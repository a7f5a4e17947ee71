"""Compiles a few kernels as a starting rank does, for sm_90, and prints what happened as JSON.

python -m tests.support.compile_ahead CASE, without TRITON_INTERPRET.
"""

import contextlib
import dataclasses
import json
import sys
import time

import psutil
import torch
import triton
import triton.language as tl

from tests.support.cross_compile import Driver
from tests.support.kernels import adapter_table, make_batch
from tp_plugins.activation import ActAndMul
from tp_plugins.compilation import compiling
from tp_plugins.epilogue import Epilogue
from tp_plugins.launcher import Launcher
from tp_plugins.soft_cap import SoftCap


def wait_for_workers(count):
    """The first is the program that forks the others."""
    while len(found := [p for p in psutil.Process().children(recursive=True) if is_worker(p)]) < count:
        time.sleep(0.01)
    return found


def is_worker(process):
    with contextlib.suppress(psutil.Error):
        return "tp_plugins.compile_workers" in process.cmdline()


def launch(compiler):
    batch = dataclasses.replace(make_batch("usual-few", adapter_table(torch.device("cpu")))[0], launcher=compiler)
    x = torch.empty(3, 256, dtype=torch.bfloat16)
    SoftCap(cap=30.0).run(batch, {"x": x})
    Epilogue(0, (128, 128), tail=ActAndMul()).run(batch, {"x": x, "y": x})


@triton.jit
def _wrong(x_ptr, PDL: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, 3), 0)


def main(case):
    triton.runtime.driver.set_active(Driver(90))
    if case == "no_workers":
        sys.executable = "/nonexistent"
    seen = {"compiled_here": [], "loaded": [], "warnings": [], "error": None}

    def note(*, src, cache_hit, **_):
        seen["loaded" if cache_hit else "compiled_here"].append(src.name)

    triton.knobs.compilation.listener = note
    try:
        with compiling(Launcher(pdl=True), seen["warnings"].append) as compiler:
            launch(compiler)
            if case == "wrong_kernel":
                compiler(_wrong, (1,), torch.empty(4))
            elif case == "workers_killed":
                wait_for_workers(1)[0].kill()
            elif case == "rank_killed":
                print(json.dumps([process.pid for process in wait_for_workers(2)]), flush=True)
                psutil.Process().kill()
    except triton.CompilationError as error:
        seen["error"] = str(error)
    print(json.dumps(seen | {"children": len(psutil.Process().children(recursive=True))}))


if __name__ == "__main__":
    main(sys.argv[1])
