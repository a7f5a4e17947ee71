"""`tp-runtime doctor`"""

from __future__ import annotations

import importlib
import platform
import shutil
import warnings

import psutil
import typer

from tp_plugins.errors import ConfigError

# Each module, and what is lost without it.
_REQUIRED = ("torch", "ray", "transformers", "zmq", "msgspec")
_OPTIONAL = {
    "triton": ("cuda", "the GPU engines"),
    "cupy": ("cuda", "several GPU ranks"),
    "mpi4py": ("mpi", "--launcher mpi"),
    "fastapi": ("serve", "tp-runtime serve"),
}


def doctor() -> None:
    """Say what this machine can run and what it lacks. The exit status is 1 if it cannot run what it should."""
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    problems = []
    print(f"python        {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"host          {psutil.cpu_count()} cores, {psutil.virtual_memory().available / 1e9:.1f} GB free")
    for index, gpu in enumerate(gpus):
        print(f"gpu {index:<9} {gpu.name}, {gpu.total_memory / 1e9:.0f} GB, compute capability {gpu.major}.{gpu.minor}")
        if gpu.major < 8:
            problems.append(f"GPU {index} is older than Ampere, which the kernels need; use engine='cpu'")
    if not gpus:
        print("gpu           none")
        if shutil.which("nvidia-smi") and not torch.version.cuda:
            problems.append("an NVIDIA driver is installed, but this torch was built without CUDA")
    for module in (*_REQUIRED, *_OPTIONAL):
        try:
            with warnings.catch_warnings(action="ignore"):
                print(f"{module:<13} {importlib.import_module(module).__version__}")
        except Exception as error:  # a broken install can raise anything
            extra, purpose = _OPTIONAL.get(module, ("", "everything"))
            advice = f"pip install 'tp-runtime[{extra}]'" if extra else "reinstall tp-runtime"
            print(f"{module:<13} missing, needed for {purpose}: {advice}")
            if not extra or (gpus and extra == "cuda"):
                problems.append(f"{module} does not import ({error}); {advice}")
    try:
        from tp_workers.backends.tensorrt.library import PLUGIN_LAYERS, trt

        print(f"{trt.__name__:<13} {trt.__version__}, {'with' if PLUGIN_LAYERS else 'without'} plugin layers")
    except ConfigError as error:
        print(f"tensorrt      unusable: {error}")
    if gpus and not (shutil.which("gcc") or shutil.which("clang")):
        problems.append("Triton needs a C compiler, and neither gcc nor clang is on the PATH")
    print(f"engine        {'cuda' if gpus else 'cpu'}, unless a Ray cluster supplies other hardware")
    for problem in problems:
        print(f"problem       {problem}")
    raise typer.Exit(1 if problems else 0)
