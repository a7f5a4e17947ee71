"""The file that a trainer's tensors become."""

import pytest
import torch

from tp_plugins.errors import AdapterError
from tp_runtime.adapters import packing, values
from tp_workers.weights.sources import Files, Slice


def write(tensors, dtype, path):
    stored, size = packing.lay_out(tensors, dtype)
    packing.write(tensors, stored, size, dtype, str(path))
    assert path.stat().st_size == size
    return stored


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("run_bytes", [16, 400, 1 << 20])
def test_only_the_factors_are_rounded(tmp_path, monkeypatch, device, run_bytes):
    monkeypatch.setattr(packing, "_RUN_BYTES", run_bytes)
    factors = {
        "q.lora_A.default.weight": torch.randn(3, 7, device=device, requires_grad=True),
        "q.lora_B.weight": torch.randn(3, 101, dtype=torch.float64, device=device).T,
        "embed.lora_embedding_A": torch.randn(3, 5),
    }
    tensors = {"q.lora_magnitude_vector": torch.randn(9, device=device), **factors, "q.lora_B.bias": torch.randn(9)}
    for key, stored in write(tensors, torch.bfloat16, tmp_path / "file").items():
        read = Slice(values.source(str(tmp_path / "file"), stored)).read(Files(), torch.float32, torch.device("cpu"))
        assert torch.equal(read, (tensors[key].bfloat16() if key in factors else tensors[key]).float().cpu())


@pytest.mark.parametrize(("value", "fault"), [(1e5, "values too large for float16"), (torch.nan, "NaN or infinity")])
@pytest.mark.parametrize("key", ["q.lora_A.weight", "q.lora_magnitude_vector"])
def test_the_tensor_at_fault_is_named(tmp_path, key, value, fault):
    tensors = {"q.lora_A.weight": torch.ones(4, 5), "q.lora_magnitude_vector": torch.ones(5)}
    tensors[key].view(-1)[2] = value
    with pytest.raises(AdapterError, match=f"{key} holds {fault}"):
        write(tensors, torch.float16, tmp_path / "file")
