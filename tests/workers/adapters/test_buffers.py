"""One rank's adapter memory, in this process."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.variants import VARIANTS, write_variant
from tp_runtime import AdapterError
from tp_runtime.adapters.disk import Disk
from tp_runtime.adapters.reader import Reader
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options
from tp_workers.adapters import host, reading
from tp_workers.adapters.layout import Layout
from tp_workers.protocol.adapter_messages import Contents
from tp_workers.weights.sources import Files

CPU = torch.device("cpu")


def read(schedule, path):
    """Into the middle of a pool that has been used."""
    pool = torch.full((256 + schedule.layout.size,), 255, dtype=torch.uint8)
    return reading.Reader(CPU).read(schedule, Files(), path, pool[256:])


@pytest.mark.parametrize("name", ["patterns-dora", "lora-bias-and-all", "ends-added-dora", "tokens-added"])
def test_kernels_are_pointed_at_what_references_see_however_the_file_is_cut(zoo, tmp_path, monkeypatch, name):
    checkpoint = Checkpoint.open(zoo.model("llama"))
    executor_config = make_executor_config(checkpoint, Options(tensor_parallel_size=2, dtype="bfloat16"), "cpu")
    folder = write_variant(zoo.model("llama"), tmp_path / name, name)
    version = Reader(checkpoint, executor_config, Disk(tmp_path, None, bool, print)).from_folder(name, folder)
    for build in executor_config.ranks:
        layout = Layout(Contents.decode(version.description.contents), build.shard.targets, torch.bfloat16)
        packed = read(reading.Schedule(layout, CPU), version.file.path)
        entries = layout.entries(packed.buffer.data_ptr())
        assert {number: weights.entry() for number, weights in packed.items()} == {n: list(entries[n]) for n in packed}
        assert not np.delete(entries, list(packed), axis=0).any()
        assert not (entries[:, [0, 1, 2, 3, 6, 7]] % 16).any()
        with monkeypatch.context() as patch:
            for constant, value in (("ROUND_BYTES", 8192), ("_GAP_BYTES", 64), ("_READ_BYTES", 1000)):
                patch.setattr(reading, constant, value)
            schedule = reading.Schedule(layout, CPU)
            assert torch.equal(read(schedule, version.file.path).buffer, packed.buffer)
        assert len(schedule.rounds) > 1


def test_tied_factors_that_have_come_apart_are_refused(zoo, tmp_path):
    checkpoint = Checkpoint.open(zoo.model("llama-tied"))
    reader = Reader(checkpoint, make_executor_config(checkpoint, Options(), "cpu"), Disk(tmp_path, None, bool, print))
    tensors = load_file(write_variant(zoo.model("llama-tied"), tmp_path, "ends-tied") / "adapter_model.safetensors")
    assert reader.from_memory("tied", tensors, VARIANTS["ends-tied"].config).description.rank == 4
    tensors["base_model.model.lm_head.lora_A.weight"] = torch.ones(4, 96)
    with pytest.raises(AdapterError, match="different factors"):
        reader.from_memory("tied", tensors, VARIANTS["ends-tied"].config)


def test_host_memory_loses_nothing_to_fragmentation(monkeypatch):
    monkeypatch.setattr(host, "SLAB_BYTES", 100)
    tier, kept, draw = host.HostTier(CPU), {}, random.Random(0)
    for version in range(300):
        size = draw.randrange(1, 400)
        while sum(map(len, kept.values())) + size > 1000:
            tier.forget(gone := draw.choice(list(kept)))
            del kept[gone]
        kept[version] = torch.randint(256, (size,), dtype=torch.uint8)
        tier.put(version, kept[version])
        for version, buffer in kept.items():
            tier.get(version, restored := torch.empty_like(buffer))
            assert torch.equal(restored, buffer)
    assert len(tier._slabs) == 10
