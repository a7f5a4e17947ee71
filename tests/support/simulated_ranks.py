"""Random traffic through a scheduler, on ranks that keep tokens where real ones keep their KV."""

import random
import zlib
from collections import deque

from tests.support.scheduling import Bench, adapter
from tp_plugins.batch import BLOCK_SIZE, CachePlace
from tp_plugins.cache import CacheGroup, KVCacheSpec, StateSpec
from tp_plugins.metadata import Limits
from tp_workers.protocol.adapter_messages import Commit, Stage
from tp_workers.protocol.draft_lookup import looked_up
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


def visible(groups, number, history):
    return repr(number).encode() + b"".join(history[-group.window :] for group in groups for _ in range(group.width))


def hashed(seen):
    return zlib.crc32(seen) % 20


class Ranks:
    """Keeps tokens in the pool's blocks, each marked with its place and adapter, and chooses from all that it reads."""

    def __init__(self, bench, groups, adapters, choose=hashed):
        self._bench, self._groups, self._choose = bench, groups, choose
        self._lengths = {one.number: one.description.size // 10 for one in adapters if one}
        self._pool, self._runs, self._slots, self._previous, self._done = {}, {}, {}, [], 0
        self.replies = deque()

    def execute(self, step):
        for command in self._bench.sent[self._done :]:
            self._run(command)
        self._done, sequences = len(self._bench.sent), step.forward.sequences
        previous = dict(enumerate(self._previous))
        previous.update(enumerate(looked_up(step.forward.lookups, self._previous), self._bench.limits.sequences))
        tokens = bytes(token if token >= 0 else previous[-1 - token] for token in sequences.tokens)
        numbers = [self._slots.get(span.adapter_slot) for span in sequences.spans() for _ in tokens[span.rows]]
        seen = {row: repr(numbers[row]).encode() for row in step.forward.logits_indices}
        for number, group in enumerate(self._groups):
            layer = self._recur if isinstance(group.spec, StateSpec) else self._attend
            for part in range(group.width):
                place = CachePlace(number, part, group.width, group.window)
                for row, history in layer(list(sequences.spans(place)), place, tokens, seen):
                    seen[row] += history
        assert all(self._pool[block] == (number,) for number in set(numbers) for block in self._runs.get(number, ()))
        self._previous = [self._choose(seen[row]) for row in step.forward.logits_indices]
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


def check_random_traffic(seed, groups, choose=hashed, **options):
    """Every answer is that of its request alone, and no block is lost."""
    generator = random.Random(seed)
    max_tokens = generator.choice([50, 128, 300])
    alone = Limits(max_tokens, 1, cache_groups=groups).max_blocks(400)  # the least that lets every request run
    shared = generator.choice([5, 5, 4 * alone])
    bench = Bench(alone + shared, max_tokens, 5, 3, shared_blocks=shared, cache_groups=groups, **options)
    scheduler, kv_cache = bench.scheduler, bench.scheduler.kv_cache_manager
    adapters = [None, None, adapter(10), adapter(10), adapter(20), adapter(40)]
    ranks, cases, prefix = Ranks(bench, groups, adapters, choose), {}, generator.choices(range(20), k=300)
    call = object() if seed % 2 else None
    for _ in range(20_000):
        if len(cases) == 12 and all(request.is_finished for request in cases):
            break
        if len(cases) < 12 and generator.random() < 0.1:
            version, prompt = generator.choice(adapters), prefix[: generator.choice([1, 30, 64, 100, 128, 300])]
            prompt += generator.choices(range(20), k=generator.choice([0, 0, 0, 29]))
            scores, tokens = generator.choice([None, None, None, 0]), generator.randint(1, 70)
            request = bench.add(version, prompt, tokens, [len(cases) % 3 - 1], call=call, prompt_logprobs=scores)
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
            answer += bytes([choose(visible(groups, number, prompt + answer))])
        sampled = bytes(bench.sampled(request))
        assert answer.startswith(sampled) if cancelled else sampled == answer
        assert cancelled or len(bench.outputs[request]) == len(answer) + request.num_prompt_logprobs
    assert kv_cache.usage == 0
    return bench
