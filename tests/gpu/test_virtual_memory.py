"""Memory that leaves the GPU, and comes back under a CUDA graph."""

import pytest
import torch

pytestmark = pytest.mark.gpu


def test_a_graph_reads_restored_weights_and_a_failed_restore_holds_nothing():
    from tp_workers.runner.offload import Offload

    device = torch.device("cuda", 0)
    originals = {"a": torch.randn(3, 5, device=device), "b": torch.randn(999, 5, device=device).bfloat16()}
    offload = Offload(originals, 64 << 20, device)
    weights, pool = offload.replace_originals()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pool.fill_(2)
        result = weights["a"] * weights["b"][-3:] + pool[-1]
    offload.release()
    assert offload.mapped_bytes == 0

    offload._step_bytes = 1 << 40
    assert "which has" in offload.restore()
    assert offload.mapped_bytes == 0

    offload._step_bytes = 0
    assert offload.restore() == ""
    graph.replay()
    assert torch.equal(result, originals["a"] * originals["b"][-3:] + 2)
    offload.close()
