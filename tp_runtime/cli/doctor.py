"""`tp-runtime doctor`"""

from __future__ import annotations

import importlib
import platform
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
    print(f"python        {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"host          {psutil.cpu_count()} cores, {psutil.virtual_memory().available / 1e9:.1f} GB free")
    missing = _list_modules()
    problems = [missing[module] for module in _REQUIRED if module in missing]
    if not problems:
        _list_tensorrt()
        problems = _list_gpus(missing)
    for problem in problems:
        print(f"problem       {problem}")
    raise typer.Exit(1 if problems else 0)


def _list_modules() -> dict[str, str]:
    """Gives the cause for each that does not import."""
    missing = {}
    for module in (*_REQUIRED, *_OPTIONAL):
        try:
            with warnings.catch_warnings(action="ignore"):
                print(f"{module:<13} {importlib.import_module(module).__version__}")
        except Exception as error:  # a broken install can raise anything
            extra, purpose = _OPTIONAL.get(module, ("", "everything"))
            advice = f"pip install 'tp-runtime[{extra}]'" if extra else "reinstall tp-runtime"
            print(f"{module:<13} missing, needed for {purpose}: {advice}")
            missing[module] = f"{module} does not import ({error}); {advice}"
    return missing


def _list_tensorrt() -> None:
    try:
        from tp_workers.backends.tensorrt.library import PLUGIN_LAYERS, trt

        print(f"{trt.__name__:<13} {trt.__version__}, {'with' if PLUGIN_LAYERS else 'without'} plugin layers")
    except ConfigError as error:
        print(f"tensorrt      unusable: {error}")


def _list_gpus(missing: dict[str, str]) -> list[str]:
    """Gives what would stop a GPU rank."""
    import torch

    from tp_workers import requirements

    count, driver = torch.cuda.device_count(), requirements.driver_version()
    print("driver        " + (f"for CUDA {driver[0]}.{driver[1]}" if driver else "none"))
    if not count and (torch.version.cuda or not driver):
        print("gpu           none\nengine        cpu, unless a Ray cluster supplies GPUs")
        return []
    if problem := requirements.driver_problem():
        print("gpu           unusable")
        return [problem]
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        print(f"gpu {index:<9} {gpu.name}, {gpu.total_memory / 1e9:.0f} GB, compute capability {gpu.major}.{gpu.minor}")
    print("engine        cuda, unless a Ray cluster supplies other hardware")
    problems = [*map(requirements.card_problem, range(count)), missing.get("triton"), *requirements.compiler_problems()]
    return list(filter(None, [*problems, missing.get("cupy") or requirements.cupy_problem()]))
