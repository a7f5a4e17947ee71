import contextlib
import gc
import os

# Ranks and pytest's workers outnumber the cores, so a thread that spins takes time from the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // int(workers))))
    gc.disable()  # until the tests are collected: imports leave little garbage
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles the package again

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
    import tests.support.interpreter  # noqa: F401

    # A thread of Gloo's that wakes would preempt the holder of a lock, and then spin on it. Children inherit this.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["RAY_ADDRESS"] = "local"  # never join a cluster that happens to run here
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_report_header():
    if torch.cuda.is_available():
        return f"GPU tests run on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return "no GPU: ranks run on the CPU, and kernels in Triton's interpreter"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through torch and transformers
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(autouse=True)
def _give_back_gpu_memory():
    """Several pytest processes may share the card."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def ray_session():
    """Keeps one embedded Ray up, so that each LLM pays only for its ranks."""
    from tests.support.forkserver import forked_workers
    from tp_runtime.executor.launchers.ray_session import RaySession

    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():  # an import may initialise CUDA, which a fork would break
            stack.enter_context(forked_workers())
        RaySession.enter()
        stack.callback(RaySession.leave)
        yield


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.models import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def tiny_llm(ray_session, zoo):
    """The tiny Llama on 2 CPU ranks with the adapters of `ADAPTERS`. Tests leave it as they found it."""
    from tp_runtime import LLM

    with LLM(zoo.model("llama"), 2, engine="cpu", max_num_batched_tokens=48) as llm:
        for name, folder in zoo.adapters("llama").items():
            llm.load_adapter(name, folder)
        yield llm


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Where kernels run: on the GPU if there is one, else in the interpreter."""
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU here")
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")
