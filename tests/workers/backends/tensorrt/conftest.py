import pytest
import torch

from tests.support.plans import run_plans_on_the_cpu


@pytest.fixture
def plans(tmp_path, monkeypatch):
    """This process's plans, starting with none loaded and an empty cache."""
    from tp_workers.backends import tensorrt
    from tp_workers.backends.tensorrt.store import Store

    if not torch.cuda.is_available():
        run_plans_on_the_cpu(monkeypatch)
    tensorrt.plans.cache_clear()
    tensorrt.plans().store = Store(tmp_path / "cache")
    yield tensorrt.plans()
    tensorrt.plans.cache_clear()
