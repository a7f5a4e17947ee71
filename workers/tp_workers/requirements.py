"""What a GPU rank needs of its machine. A rank refuses to start without it, and `tp-runtime doctor` lists it."""

from __future__ import annotations

import ctypes
import os
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch

from tp_plugins.errors import ConfigError

_AMPERE = 8  # the major compute capability
_CUPY = 14  # before it, NCCL's id is a tuple and not bytes


def check_gpu(device: torch.device) -> None:
    if problem := driver_problem() or card_problem(device.index):
        raise ConfigError(problem)


def check_triton() -> None:
    """On the current device."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # this builds Triton's C helper, unless its cache has it
    except ImportError as error:
        raise ConfigError(f"the GPU engines need Triton ({error}): pip install 'tp-runtime[cuda]'") from error
    except Exception as error:
        raise ConfigError("; ".join([f"Triton cannot start: {error}", *compiler_problems()])) from error


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver runs, or None without a driver."""
    try:
        library, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def driver_problem() -> str | None:
    """Why torch cannot use this machine's GPUs. It counts them through NVML, which works with any driver."""
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA; install a build for CUDA 13, or use engine='cpu'"
    with warnings.catch_warnings(record=True, action="always") as causes:
        if torch.cuda.is_available():
            return None
    needed, found = int(torch.version.cuda.partition(".")[0]), driver_version()
    if found is None:
        return "the NVIDIA driver's libcuda.so.1 was not found; install the driver, or add it to LD_LIBRARY_PATH"
    if found[0] < needed:
        return (
            f"the NVIDIA driver runs CUDA {found[0]}.{found[1]} at most, and torch {torch.__version__} needs CUDA "
            f"{needed}; update the driver (CUDA 13 needs 580 or later), or use engine='cpu'"
        )
    return "; ".join(["CUDA finds no GPU that it can use", *(str(cause.message) for cause in causes or ())])


def card_problem(index: int) -> str | None:
    card = torch.cuda.get_device_properties(index)
    if card.major >= _AMPERE:
        return None
    return (
        f"GPU {index} ({card.name}) has compute capability {card.major}.{card.minor}, and the kernels need "
        f"{_AMPERE}.0 (Ampere) or later; use engine='cpu'"
    )


def compiler_problems() -> list[str]:
    """Triton builds a Python extension when it first runs."""
    problems = []
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        problems.append("Triton needs a C compiler; install gcc or clang, or set CC")
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        problems.append(f"Triton needs Python's headers, and {header} is missing; install {package} or its like")
    return problems


def cupy_problem() -> str | None:
    advice = f"several GPU ranks need CuPy {_CUPY} or later, with NCCL"
    try:
        import cupy
        from cupy.cuda import nccl
    except ImportError as error:
        return f"{advice} ({error}): pip install 'tp-runtime[cuda]'"
    if int(cupy.__version__.partition(".")[0]) < _CUPY:
        return f"{advice}, and this is {cupy.__version__}: pip install --upgrade cupy-cuda13x"
    return None if nccl.available else f"{advice}, and it cannot load libnccl: pip install nvidia-nccl-cu13"
