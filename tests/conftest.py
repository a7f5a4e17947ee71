import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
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


@pytest.fixture(scope="session")
def ray_session():
    """Keeps one embedded Ray up, so that each LLM pays only for its ranks."""
    from tp_runtime.executor.launchers.ray_session import RaySession

    RaySession.enter()
    yield
    RaySession.leave()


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
    return torch.device("cuda" if request.param == "cuda" else "cpu")
