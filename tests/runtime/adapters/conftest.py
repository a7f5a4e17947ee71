import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tp_runtime import LLM


@pytest.fixture
def edited(zoo, tmp_path):
    """Copies one of the zoo's adapters, with changes to its configuration and, through a function, to its tensors."""

    def edit(source="lora", change=None, folder=tmp_path / "edited", **config):
        shutil.copytree(zoo.adapters("llama")[source], folder, dirs_exist_ok=True)
        settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
        if change:
            tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
            change(tensors)
            save_file(tensors, weights)
        return folder

    return edit


@pytest.fixture
def llm(tiny_llm):
    """`tiny_llm`, which gets back its own adapters and no others."""
    before = {info.name for info in tiny_llm.adapters()}
    yield tiny_llm
    for name in {info.name for info in tiny_llm.adapters()} - before:
        tiny_llm.unload_adapter(name)


@pytest.fixture(scope="session")
def _cramped(ray_session, zoo, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("cramped") / "tenants"
    tenants.mkdir()
    limits = dict(max_loras=2, adapter_gpu_bytes=260_000, adapter_host_bytes=230_000, adapter_disk_bytes=1_500_000)
    batches = dict(num_gpu_blocks_override=7, max_num_batched_tokens=80, max_num_seqs=4)
    with LLM(zoo.model("llama"), 2, engine="cpu", adapter_dir=tenants, **limits, **batches) as llm:
        yield llm, tenants


@pytest.fixture
def cramped(_cramped):
    """An LLM with little room in any tier, and its empty `adapter_dir`."""
    yield _cramped
    llm, tenants = _cramped
    shutil.rmtree(tenants)
    tenants.mkdir()
    for info in llm.adapters():
        llm.unload_adapter(info.name)
