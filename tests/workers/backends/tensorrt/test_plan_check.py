import pytest
import torch

from tests.workers.runner.test_kernel_check import check, model_runner
from tp_plugins.errors import ConfigError
from tp_workers.backends.tensorrt.execution import Runner
from tp_workers.backends.tensorrt.library import PLUGIN_LAYERS


@pytest.mark.skipif(PLUGIN_LAYERS, reason="a plan with plugin layers is not checked as a whole")
def test_plans_are_checked_like_kernels(kernel_device, plans, zoo, monkeypatch):
    runner = model_runner(
        zoo.model("mistral"), kernel_device, engine="tensorrt", max_num_seqs=2, max_num_batched_tokens=16
    )
    assert "TensorRT's plan for Gemm" in {found.plugin for found in check(runner)}
    run = Runner.__call__

    def doubled(*arguments):
        y, *rest = run(*arguments)
        if y.is_cuda:
            torch.cuda.synchronize()
        return 2 * y, *rest

    monkeypatch.setattr(Runner, "__call__", doubled)
    with pytest.raises(ConfigError, match=r": TensorRT's plan for Gemm is off by [^;]*$"):
        check(runner)
