"""`adapter_dir`, the budgets and the life of a name, on real ranks."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch

from tests.support.models import random_prompts, token_logprobs
from tp_runtime import AdapterError, SamplingParams, UnknownAdapterError

(PROMPT,) = random_prompts([12])
LONG = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)


def tiers(llm):
    return {info.name: info.tier for info in llm.adapters()}


def assert_gives(llm, name, zoo, source):
    theirs = token_logprobs(zoo.reference("llama", source), PROMPT)
    torch.testing.assert_close(torch.tensor(llm.score([PROMPT], name)[0]), theirs, atol=1e-3, rtol=0)


def test_subfolders_load_on_first_use_and_come_back_from_every_tier(cramped, edited, zoo):
    llm, tenants = cramped
    for name in "abc":
        edited("dora", folder=tenants / name)
    assert tiers(llm) == dict.fromkeys("abc", "disk")
    for name in "abc":
        assert_gives(llm, name, zoo, "dora")
    assert tiers(llm) == {"a": "disk", "b": "host", "c": "gpu"}
    for name in "ba":
        assert_gives(llm, name, zoo, "dora")


def test_a_name_cannot_leave_the_folder(cramped, edited):
    llm, tenants = cramped
    outside = edited(folder=tenants.parent / "outside")
    edited(folder=tenants / "inner/nested")
    edited(folder=tenants / ".hidden")
    (tenants / "link").symlink_to(outside)
    for name in ("../outside", str(outside), "inner/nested", "link", "..", ".", "", ".hidden", "a\0b", "x" * 5000):
        with pytest.raises(UnknownAdapterError):
            llm.score([PROMPT], name)
    (edited(folder=tenants / "linked-file") / "chat_template.jinja").symlink_to(outside / "README.md")
    with pytest.raises(AdapterError, match="leads out of adapter_dir"):
        llm.score([PROMPT], "linked-file")
    assert llm.adapters() == []


def test_the_ranks_refuse_a_bad_number_in_a_subfolder_until_it_is_mended(cramped, edited, zoo):
    llm, tenants = cramped
    key = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    edited(folder=tenants / "a", change=lambda tensors: tensors[key][-1].fill_(torch.nan))  # on the last rank alone
    with pytest.raises(AdapterError, match=r"layers\.1\.mlp\.up_proj holds NaN"):
        llm.score([PROMPT], "a")
    edited(folder=tenants / "a")
    assert_gives(llm, "a", zoo, "lora")


def test_a_subfolder_is_read_again_only_after_unloading(cramped, edited, zoo):
    llm, tenants = cramped
    edited(folder=tenants / "a")
    version = llm._engine.adapter_registry.get("a")
    while not version.copy:
        time.sleep(0.01)
    edited("partial", folder=tenants / "a")
    assert_gives(llm, "a", zoo, "lora")
    llm.unload_adapter("a")
    assert_gives(llm, "a", zoo, "partial")


def test_the_disk_budget_drops_only_what_can_be_read_again(cramped, edited, zoo, tmp_path):
    llm, _ = cramped
    for index in range(9):
        llm.load_adapter(f"t{index}", edited("dora", folder=tmp_path / str(index)))
    folder = Path(llm._engine.adapter_registry.get("t8").file.path).parent
    assert sum(os.lstat(path).st_size for path in folder.glob("adapter-*") if not path.is_symlink()) <= 1_500_000
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(AdapterError, match="left the disk tier"):
        llm.score([PROMPT], "t1")
    assert_gives(llm, "t0", zoo, "dora")
    with pytest.raises(AdapterError, match="adapter_disk_bytes=1500000"):
        for index in range(9):
            llm.load_adapter(f"only-here-{index}", source := edited("dora"))
            shutil.rmtree(source)
    assert_gives(llm, "only-here-0", zoo, "dora")


def test_pins(cramped, edited, zoo):
    llm, _ = cramped
    llm.load_adapter("pinned", edited("partial"), pin=True)
    assert tiers(llm) == {"pinned": "gpu"}
    for name in "ab":
        llm.load_adapter(name, edited())
        assert_gives(llm, name, zoo, "lora")
    llm.load_adapter("pinned", edited("dora"), replace=True)
    assert [(info.tier, info.rank) for info in llm.adapters() if info.pinned] == [("gpu", 20)]
    with pytest.raises(AdapterError, match="cannot pin"):
        llm.load_adapter("a", edited("dora"), replace=True, pin=True)
    llm.load_adapter("large", edited("dora"))
    with pytest.raises(AdapterError, match="beside the 1 pinned"):
        llm.score([PROMPT], "large")
    assert_gives(llm, "pinned", zoo, "dora")


def test_an_adapter_larger_than_the_pool_is_refused_at_load(cramped, edited):
    ends = {f"base_model.model.{name}.weight": torch.ones(301, 96) for name in ("lm_head", "model.embed_tokens")}
    with pytest.raises(AdapterError, match="more than adapter_gpu_bytes=260000"):
        cramped[0].load_adapter("large", edited("dora", lambda tensors: tensors.update(ends)))


def test_running_requests_finish_on_the_old_weights_and_unloading_waits_for_them(cramped, edited, zoo):
    llm, _ = cramped
    llm.load_adapter("a", edited())
    new = edited("partial")
    stream = llm.stream(PROMPT, LONG, "a")
    parts = [next(stream)]
    llm.load_adapter("a", new, replace=True)
    assert_gives(llm, "a", zoo, "partial")
    llm.unload_adapter("a")
    scheduler = llm._engine.core_client.cores[0].scheduler
    assert not scheduler.unfinished_requests() and scheduler.adapter_manager.gpu_bytes == 0
    parts += stream
    theirs = token_logprobs(zoo.reference("llama", "lora"), PROMPT + [part.token_ids[0] for part in parts])
    torch.testing.assert_close(torch.tensor([part.logprobs[0] for part in parts]), theirs[-40:], atol=1e-3, rtol=0)
