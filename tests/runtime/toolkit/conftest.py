import msgspec
import pytest
import torch

from tests.support.plans import run_plans_on_the_cpu
from tp_runtime.toolkit import Session
from tp_workers.distributed import Communicator
from tp_workers.protocol.toolkit_messages import ToolkitCommand
from tp_workers.runner.toolkit_runner import ToolkitRunner
from tp_workers.weights.sources import Files


class LocalSession(Session):
    """One rank in this process. Without a GPU, its `cuda` engine runs in Triton's interpreter."""

    def _launch(self, options, folder, stack):
        device = torch.device("cuda" if torch.cuda.is_available() and options.engine != "cpu" else "cpu")
        self.runner = ToolkitRunner(device, Files(), lambda group: Communicator())

        def ask(commands):
            return [
                self.runner.dispatch(msgspec.msgpack.decode(msgspec.msgpack.encode(commands[0]), type=ToolkitCommand))
            ]

        return device.type, ask


# The interpreter and ranks that share a GPU are slow, so they run only these.
_WHOLE_NETWORKS = (
    "test_a_gated_mlp",
    "test_lora_and_dora_take_the_pointers_of_the_linear_layer_that_they_accompany",
    "test_several_modules_on_one_input",
)


def pytest_generate_tests(metafunc):
    if "session" in metafunc.fixturenames:
        names, on_gpu = ["cpu-1", "cpu-2", "cpu-3", "tensorrt-local"], ["cuda-local"]
        if metafunc.function.__name__ in _WHOLE_NETWORKS:
            names, on_gpu = [*names, "cuda-local"], ["cuda-2", "tensorrt-2"]
        marks = {"local": [pytest.mark.gpu], "2": [pytest.mark.gpu, pytest.mark.nccl]}
        names += [pytest.param(name, marks=marks[name.split("-")[1]]) for name in on_gpu]
        metafunc.parametrize("session", names, indirect=True)


@pytest.fixture(scope="session")
def sessions(request):
    """Starts each kind of session once, and again if a failure has closed it."""
    started = {}

    def get(name):
        if name not in started or not started[name]._cleanup:
            engine, ranks = name.split("-")
            if ranks == "local":
                started[name] = LocalSession(engine=engine)
            else:
                request.getfixturevalue("ray_session")
                shared = engine != "cpu" and torch.cuda.device_count() < int(ranks)
                started[name] = Session(int(ranks), engine=engine, share_gpus=shared)
        return started[name]

    yield get
    for session in started.values():
        session.close()


@pytest.fixture
def session(request, sessions, monkeypatch, tmp_path_factory):
    if request.param == "tensorrt-local":
        from tp_workers.backends.tensorrt import plans
        from tp_workers.backends.tensorrt.store import Store

        monkeypatch.setattr(plans(), "store", Store(tmp_path_factory.getbasetemp() / "plans"))
        if not torch.cuda.is_available():
            run_plans_on_the_cpu(monkeypatch)
    return sessions(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
