"""Adapters and the KV cache draw on one pool of blocks, and equal prompts share theirs."""

from pathlib import Path

import pytest

from tests.support.scheduling import Bench, adapter
from tp_plugins.batch import BLOCK_SIZE
from tp_runtime import ConfigError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.loader.memory_pool import MemoryPool
from tp_runtime.options import Options
from tp_workers.protocol.messages import CopyBlocks, ModelLoaded

SHAPE_8B = Path(__file__).parents[3] / "benchmarks/shapes/8b"


def prompt(blocks, first=0):
    return [first, *range(1, blocks * BLOCK_SIZE - 5)]


def test_an_idle_adapter_gives_its_blocks_to_a_long_request():
    bench, idle = Bench(blocks=8, shared_blocks=4), adapter(40)
    bench.run(idle)
    first, second = bench.add(prompt=prompt(4, 1), tokens=3), bench.add(prompt=prompt(4, 2), tokens=3)
    bench.step()
    assert bench.scheduler.running == [first, second] and bench.tier(idle) == "host"


def test_a_running_request_evicts_an_idle_adapter_before_it_preempts():
    bench, idle = Bench(blocks=4, shared_blocks=2), adapter(20)
    bench.run(idle)
    requests = [bench.add(prompt=prompt(1, first), tokens=20) for first in (1, 2)]
    for _ in range(25):
        bench.step()
    assert all(request.is_finished for request in requests) and bench.scheduler.num_preemptions == 0


def test_blocks_in_use_move_out_of_an_adapters_way():
    bench = Bench(blocks=8, shared_blocks=4)
    bench.add(prompt=prompt(6))
    staying = bench.add(prompt=[9], tokens=20)
    bench.step()
    assert staying.block_tables == [[6]]
    bench.run(adapter(40))
    ((moved,),) = staying.block_tables
    assert bench.sent[0] == CopyBlocks({6: moved}) and moved < 4


def test_nothing_overtakes_an_adapter_that_waits_for_kv_blocks(caplog):
    bench = Bench(blocks=8, shared_blocks=4)
    bench.add(prompt=prompt(3, 1), tokens=3), bench.add(prompt=prompt(3, 2), tokens=3)
    large, later = bench.add(adapter(40)), bench.add()
    bench.step()
    assert list(bench.scheduler.waiting) == [large, later]
    assert bench.scheduler.adapter_manager.waits == 1 and "raise gpu_memory_utilization" in caplog.text
    for _ in range(5):
        bench.step()
    assert large.is_finished and later.is_finished


@pytest.mark.parametrize(("limit", "remedy"), [({"max_loras": 1}, "max_loras"), ({"gpu_bytes": 15}, "adapter_gpu_")])
def test_each_wait_for_adapter_room_is_counted_and_the_cap_is_named_once(caplog, limit, remedy):
    bench = Bench(**limit)
    for _ in range(3):
        bench.add(adapter(), tokens=4)
    for _ in range(20):
        bench.step()
    assert bench.scheduler.adapter_manager.waits == 2 and caplog.text.count(f"raise {remedy}") == 1


@pytest.mark.parametrize(("length", "each_twin"), [(133, 5), (128, 1), (170, 1)])
def test_equal_prompts_in_one_step_are_computed_and_held_once(length, each_twin):
    bench = Bench(max_tokens=2048)
    for _ in range(8):
        bench.add(prompt=range(length), tokens=9)
    for _ in range(3):
        bench.step()
    assert 64 - bench.scheduler.kv_cache_manager.num_free_blocks == 2 + 8
    for _ in range(9):
        bench.step()
    assert bench.tokens_run == length + 7 * each_twin + 8 * 8


def pool_for(gigabytes, **given):
    """Of the 8B shape, whose blocks take 8 MiB."""
    options = Options(**given)
    config = make_executor_config(Checkpoint.open(SHAPE_8B, dummy=True), options, "cuda")
    return MemoryPool.fit(config, options, [ModelLoaded(int(gigabytes * 128), 8 << 20)], options.max_model_len)


def test_a_large_card_has_room_for_either_but_keeps_one_context_for_the_kv_cache():
    pool = pool_for(52, max_model_len=32768)
    assert (pool.num_kv_blocks, pool.adapter_blocks) == (52 * 128, range(32768 // BLOCK_SIZE, 52 * 128))


def test_a_small_card_shortens_the_default_context_and_honours_a_given_one():
    assert pool_for(2, max_model_len=12288).adapter_bytes == 1 << 29
    assert (pool_for(0.5).max_model_len, pool_for(0.5).adapter_bytes) == (2048, 1 << 28)
    with pytest.raises(ConfigError, match="room for 8128 tokens and needs 12288"):
        pool_for(1, max_model_len=12288)
