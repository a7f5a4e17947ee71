"""Sliding layers free what is behind their window, and recurrent layers save states for the prefix cache."""

import random
import zlib
from collections import deque

import pytest

from tests.support.scheduling import Bench, adapter
from tp_plugins.batch import BLOCK_SIZE, CachePlace
from tp_plugins.cache import CacheGroup, KVCacheSpec, StateSpec
from tp_plugins.metadata import Limits
from tp_runtime.core import kv_cache_groups
from tp_workers.protocol.adapter_messages import Commit, Stage
from tp_workers.protocol.messages import CopyBlocks


def attention(window=0, width=1):
    return CacheGroup(KVCacheSpec(1, 8, "float32", window=window), width=width)


def recurrent(width=2):
    return CacheGroup(StateSpec(()), width=width)


MODELS = {
    "full": (attention(),),
    "sliding": (attention(70),),
    "mixed": (attention(8, width=2), attention(), attention(128)),
    "recurrent": (recurrent(), attention()),
    "all": (attention(65), recurrent(1), attention(width=2)),
}


def next_token(groups, number, history):
    seen = [history[-group.window :] for group in groups for _ in range(group.width)]
    return zlib.crc32(repr(number).encode() + b"".join(seen)) % 20


class Ranks:
    """Keeps tokens in the pool's blocks, each marked with its place and adapter, and samples a hash of all it reads."""

    def __init__(self, bench, groups, adapters):
        self._bench, self._groups = bench, groups
        self._lengths = {one.number: one.description.size // 10 for one in adapters if one}
        self._pool, self._runs, self._slots, self._previous, self._done = {}, {}, {}, [], 0
        self.replies = deque()

    def execute(self, step):
        for command in self._bench.sent[self._done :]:
            self._run(command)
        self._done, sequences = len(self._bench.sent), step.forward.sequences
        tokens = bytes(token if token >= 0 else self._previous[-1 - token] for token in sequences.tokens)
        numbers = [self._slots.get(span.adapter_slot) for span in sequences.spans() for _ in tokens[span.rows]]
        seen = {row: repr(numbers[row]).encode() for row in step.forward.logits_indices}
        for number, group in enumerate(self._groups):
            layer = self._recur if isinstance(group.spec, StateSpec) else self._attend
            for part in range(group.width):
                place = CachePlace(number, part, group.width, group.window)
                for row, history in layer(list(sequences.spans(place)), place, tokens, seen):
                    seen[row] += history
        assert all(self._pool[block] == (number,) for number in set(numbers) for block in self._runs.get(number, ()))
        self._previous = [zlib.crc32(seen[row]) % 20 for row in step.forward.logits_indices]
        self.replies.append(self._previous)

    def _run(self, command):
        if isinstance(command, CopyBlocks):
            self._pool |= {new: self._pool.get(old) for old, new in command.moves.items()}
        elif isinstance(command, Stage):
            first = command.first_block
            self._runs[command.version] = range(first, first + self._lengths[command.version])
            self._pool |= dict.fromkeys(self._runs[command.version], (command.version,))
        elif isinstance(command, Commit):
            self._slots[command.adapter_slot] = command.version

    def _read(self, block, place, span, index):
        mark, tokens = self._pool[block]
        assert mark == (place, self._slots.get(span.adapter_slot), index)
        return tokens

    def _write(self, block, place, span, index, tokens):
        self._pool[block] = (place, self._slots.get(span.adapter_slot), index), tokens

    def _attend(self, spans, place, tokens, rows):
        for span in spans:
            index, offset = divmod(span.start, BLOCK_SIZE)
            blocks = span.block_table[index - span.first_block :]
            new = (self._read(blocks[0], place, span, index)[:offset] if offset else b"") + tokens[span.rows]
            for at in range(-(-len(new) // BLOCK_SIZE)):
                self._write(blocks[at], place, span, index + at, new[at * BLOCK_SIZE :][:BLOCK_SIZE])
        for span in spans:
            for row in rows.keys() & range(span.rows.start, span.rows.stop):
                length = span.start + row - span.rows.start + 1 - span.first_block * BLOCK_SIZE
                blocks = enumerate(span.block_table[: -(-length // BLOCK_SIZE)], span.first_block)
                held = b"".join(self._read(block, place, span, index) for index, block in blocks)
                yield row, held[:length][-place.window :]

    def _recur(self, spans, place, tokens, rows):
        targets = [span.target for span in spans]
        assert len(set(targets)) == len(targets)
        for span in spans:
            assert span.source == span.target or span.source not in targets
            before = b"" if span.source is None else self._read(span.source, place, span, span.start)
            history = before + tokens[span.rows]
            self._write(span.target, place, span, len(history), history)
            for row in rows.keys() & range(span.rows.start, span.rows.stop):
                yield row, history[: span.start + row - span.rows.start + 1]


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("model", MODELS)
def test_answers_are_those_of_each_request_alone_and_no_block_is_lost(monkeypatch, model, seed):
    monkeypatch.setattr(kv_cache_groups, "SAVE_INTERVAL", 2 * BLOCK_SIZE)
    generator, groups = random.Random(seed), MODELS[model]
    max_tokens = generator.choice([50, 128, 300])
    alone = Limits(max_tokens, 1, cache_groups=groups).max_blocks(400)  # the least that lets every request run
    shared = generator.choice([5, 5, 4 * alone])
    bench = Bench(alone + shared, max_tokens, 5, 3, shared_blocks=shared, cache_groups=groups)
    scheduler, kv_cache = bench.scheduler, bench.scheduler.kv_cache_manager
    adapters = [None, None, adapter(10), adapter(10), adapter(20), adapter(40)]
    ranks, cases, prefix = Ranks(bench, groups, adapters), {}, generator.choices(range(20), k=300)
    for _ in range(20_000):
        if len(cases) == 12 and all(request.is_finished for request in cases):
            break
        if len(cases) < 12 and generator.random() < 0.1:
            version, prompt = generator.choice(adapters), prefix[: generator.choice([1, 30, 64, 100, 128, 300])]
            prompt += generator.choices(range(20), k=generator.choice([0, 0, 0, 29]))
            scores = generator.choice([None, None, None, 0])
            request = bench.add(version, prompt, generator.randint(1, 70), [len(cases) % 3 - 1], prompt_logprobs=scores)
            cases[request] = version and version.number, bytes(prompt)
        while generator.random() < 0.8 and (step := scheduler.schedule()):
            ranks.execute(step)
            held = {block for request in scheduler.running for table in request.block_tables for block in table}
            assert held.issuperset(block for table in step.forward.sequences.block_tables for block in table)
            assert len(held) + kv_cache.num_free_blocks + kv_cache._num_lent_blocks == kv_cache.num_blocks
        if ranks.replies and generator.random() < 0.7:
            bench.reply(*ranks.replies.popleft())
        if generator.random() < 0.5:
            bench.stage()
        if scheduler.running and generator.random() < 0.003:
            scheduler.finish_request(generator.choice(list(scheduler.running)), RuntimeError("cancelled"))
    for request, (number, prompt) in cases.items():
        answer, cancelled = b"", bench.outputs[request][-1].error
        while len(prompt + answer) < request.max_num_tokens and not request.stop_token_ids & set(answer):
            answer += bytes([next_token(groups, number, prompt + answer)])
        sampled = bytes(bench.sampled(request))
        assert answer.startswith(sampled) if cancelled else sampled == answer
        assert cancelled or len(bench.outputs[request]) == len(answer) + request.num_prompt_logprobs
    assert kv_cache.usage == 0


def steps(bench, count):
    for _ in range(count):
        bench.step()


def test_a_sliding_group_holds_its_window_and_one_step():
    bench = Bench(max_tokens=256, cache_groups=(attention(100, width=3), attention()))
    request, held = bench.add(prompt=range(1000), tokens=200), []
    while not request.is_finished:
        bench.step()
        held += [len(table) for table in request.block_tables[:1]]
    assert held[:4] == [3 * 4, 3 * 6, 3 * 6, 3 * 6] and set(held[4:]) == {3 * 2, 3 * 3}


def test_a_prefix_hits_while_the_window_at_its_end_is_cached():
    bench = Bench(blocks=14, max_tokens=64, cache_groups=(attention(64), attention()))
    assert bench.run(prompt=range(520)) == 520  # which evicts the sliding group's first blocks
    assert bench.run(prompt=range(520)) == 8
    assert bench.run(prompt=range(70)) == 70


def test_a_hit_that_one_group_shortens_must_suit_the_others_too():
    bench = Bench(cache_groups=(attention(64), attention()))
    request = bench.add(prompt=range(330))
    bench.step()
    pool, hashes = bench.scheduler.kv_cache_manager._pool, request.block_hashes
    pool.discard(hashes[3] + b"1 0")  # the full group now has 3 blocks,
    pool.discard(hashes[2] + b"0 0")  # where the sliding one lacks its window
    assert bench.run(prompt=range(330)) == 330 - 2 * BLOCK_SIZE


@pytest.mark.parametrize(("model", "each_twin"), [("mixed", 1), ("recurrent", 42)])
def test_equal_prompts_in_one_step_are_computed_once(model, each_twin):
    bench = Bench(blocks=256, max_tokens=2048, cache_groups=MODELS[model])
    for _ in range(8):
        bench.add(prompt=range(170), tokens=3)
    steps(bench, 8)
    assert bench.tokens_run == 170 + 7 * each_twin + 8 * 2


def test_a_state_is_saved_where_prompts_part():
    bench = Bench(blocks=256, max_tokens=2048, cache_groups=MODELS["recurrent"])
    for own in range(8):
        bench.add(prompt=[*range(200), *[own] * 100])
    steps(bench, 8)
    assert bench.tokens_run <= 2 * 300 + 6 * (300 - 192)
    assert bench.run(prompt=[*range(200), 9]) == 9


def test_a_long_prefill_saves_states_on_its_way():
    bench = Bench(blocks=512, max_tokens=1000, cache_groups=MODELS["recurrent"])
    bench.run(prompt=range(10_000))
    assert bench.run(prompt=[*range(9500), 1]) < 9501 - 2 * kv_cache_groups.SAVE_INTERVAL


def test_decoding_copies_nothing_and_keeps_only_its_latest_state_for_the_next_turn():
    bench = Bench(cache_groups=MODELS["recurrent"])
    request, held = bench.add(prompt=range(10), tokens=200), []
    while not request.is_finished:
        bench.step()
        held += [len(table) for table in request.block_tables[:1]]
    assert not bench.sent and (held.count(4), held.count(2)) == (3, len(held) - 3)
    assert bench.run(prompt=[*request.token_ids, 1]) == 211 - 192
    assert bench.run(prompt=request.token_ids[:130]) == 130


def test_without_the_prefix_cache_a_prompt_is_one_step_and_one_state():
    bench = Bench(blocks=7, enable_prefix_caching=False, cache_groups=MODELS["recurrent"])
    request = bench.add(prompt=range(300))
    bench.step()
    assert request.is_finished
