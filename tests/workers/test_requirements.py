"""Cards, drivers and installs that we do not have, as torch and CuPy would describe them."""

import re
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
import triton
from typer.testing import CliRunner

from tp_plugins.compilation import compiling
from tp_plugins.launcher import Launcher
from tp_runtime import ConfigError
from tp_runtime.cli import app
from tp_workers import distributed, requirements
from tp_workers.worker import _failure


def pretend(monkeypatch, built_for="13.0", driver=(13, 0), capability=(9, 0)):
    usable = bool(built_for and driver and driver[0] >= int(built_for.partition(".")[0]))

    def properties(index):
        if not usable:
            raise RuntimeError("The NVIDIA driver on your system is too old")
        major, minor = capability
        return SimpleNamespace(name="Card", major=major, minor=minor, total_memory=16e9, multi_processor_count=100)

    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(built_for and driver)))  # NVML's count
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(requirements, "driver_version", lambda: driver)


def doctors_problems():
    result = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    problems = [line for line in result.stdout.splitlines() if line.startswith("problem")]
    assert result.exit_code == bool(problems)
    return "\n".join(problems)


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (dict(driver=(12, 4)), "runs CUDA 12.4 at most"),
        (dict(capability=(7, 5)), "compute capability 7.5, and the kernels need 8.0"),
        (dict(built_for=None), "was built without CUDA"),
    ],
)
def test_a_rank_and_doctor_name_what_is_too_old(monkeypatch, machine, words):
    pretend(monkeypatch, **machine)
    with pytest.raises(ConfigError, match=words):
        requirements.check_gpu(torch.device("cuda", 0))
    assert words in doctors_problems()


def test_ampere_will_do(monkeypatch):
    pretend(monkeypatch, capability=(8, 0))
    requirements.check_gpu(torch.device("cuda", 0))
    assert "compute capability" not in doctors_problems()


def test_doctor_looks_for_pythons_headers(monkeypatch, tmp_path):
    pretend(monkeypatch)
    monkeypatch.setattr(
        requirements, "sysconfig", SimpleNamespace(**vars(sysconfig) | {"get_path": lambda *_: tmp_path})
    )
    assert f"{tmp_path}/Python.h is missing" in doctors_problems()
    (tmp_path / "Python.h").touch()
    assert "Python.h" not in doctors_problems()


def test_several_gpus_refuse_cupy_13(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="13.6.0"))
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=SimpleNamespace(available=True)))
    with pytest.raises(ConfigError, match=r"need CuPy 14 or later, with NCCL, and this is 13\.6\.0"):
        distributed.connect((0, 1), 0, torch.device("cuda", 0), None)


@pytest.mark.parametrize(
    ("capability", "roomy"),
    [((8, 0), False), ((8, 6), False), ((8, 9), False), ((9, 0), True), ((10, 0), True), ((12, 0), False)],
)
def test_only_cards_with_hoppers_shared_memory_get_its_deepest_pipelines(monkeypatch, capability, roomy):
    pretend(monkeypatch, capability=capability)
    with compiling(Launcher.for_device(torch.device("cuda", 0)), pytest.fail) as compiler:
        assert (compiler.roomy, compiler.pdl, compiler.multiprocessors) == (roomy, capability >= (9, 0), 100)


def test_a_kernel_that_is_too_large_for_the_card_is_a_config_error():
    failed = _failure(triton.OutOfResources(180224, 101376, "shared memory"))
    assert failed.kind == "ConfigError"
    assert re.search("too large for the GPU.*bfloat16.*shared memory.*180224", failed.text)
