import os
import subprocess
import sys
from pathlib import Path

HOPPER_SHARED_MEMORY = 227 * 1024


def compile_for_hopper(*arguments):
    """The shared memory of each kernel, by name."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_for_hopper", *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {name: int(shared) for name, shared in map(str.split, done.stdout.splitlines())}


def test_every_kernel_of_a_model_compiles_for_sm_90(zoo):
    kernels = compile_for_hopper(zoo.model("qwen3"))
    assert {"_skinny_gemm", "_shrink", "_rotate_and_cache", "_decode", "_prefill", "_add_norm", "_pick"} <= set(kernels)
    assert max(kernels.values()) <= HOPPER_SHARED_MEMORY
