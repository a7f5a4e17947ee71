"""The scheduler runs one step ahead of the ranks, and names the tokens that they have yet to report."""

import random
import zlib
from collections import deque

import pytest

from tests.support.scheduling import Bench, adapter
from tp_plugins.batch import BLOCK_SIZE
from tp_runtime import TpRuntimeError
from tp_runtime.core.request import RequestStatus
from tp_workers.protocol.adapter_messages import Commit, Stage
from tp_workers.protocol.messages import CopyBlocks


def test_the_second_step_names_the_first_ones_tokens_and_a_third_waits():
    bench = Bench()
    a, b = bench.add(prompt=[5, 6], tokens=9), bench.add(prompt=[7], tokens=9)
    first, second = bench.scheduler.schedule().forward, bench.scheduler.schedule().forward
    assert (first.sequences.tokens, first.logits_indices) == ([5, 6, 7], [1, 2])
    assert (second.sequences.tokens, second.sequences.num_computed_tokens) == ([-1, -2], [2, 1])
    assert bench.scheduler.schedule() is None
    bench.reply(50, 70)
    assert (a.token_ids, b.token_ids) == ([5, 6, 50, -1], [7, 70, -2])
    assert (a.num_tokens, a.num_computed_tokens) == (3, 3)


def test_no_step_is_sent_for_a_token_past_the_limit():
    bench = Bench()
    request = bench.add(tokens=1)
    assert bench.scheduler.schedule() and bench.scheduler.schedule() is None
    bench.reply(9)
    assert [(one.token_id, one.finish_reason) for one in bench.outputs[request]] == [(9, "length")]


@pytest.mark.parametrize("aborted", [False, True])
def test_the_token_in_flight_for_a_finished_request_is_dropped(aborted):
    bench = Bench()
    ending, going = bench.add(tokens=9, stop_token_ids=[] if aborted else [3]), bench.add(tokens=9)
    bench.scheduler.schedule(), bench.scheduler.schedule()
    bench.reply(3, 10)
    if aborted:
        bench.scheduler.finish_request(ending, TpRuntimeError("cancelled"))
    assert bench.scheduler.schedule().forward.sequences.tokens == [-2]  # still the second row of the step before
    bench.reply(4, 11)
    assert (bench.sampled(ending), bench.sampled(going)) == ([3], [10, 11])
    assert (ending.status, going.status) == (RequestStatus.FINISHED, RequestStatus.RUNNING)


def test_a_preempted_request_waits_for_its_token_in_flight_and_keeps_it():
    bench = Bench(blocks=2)
    older, newer = bench.add(prompt=[1] * BLOCK_SIZE, tokens=2), bench.add(prompt=[2], tokens=2)
    bench.scheduler.schedule(), bench.scheduler.schedule()
    assert (newer.status, newer.has_placeholders) == (RequestStatus.WAITING, True)
    bench.reply(10, 20)
    bench.reply(11)
    assert older.is_finished
    assert bench.scheduler.schedule().forward.sequences.tokens == [2, 20]


def next_token(adapter_number, history):
    return zlib.crc32(repr((adapter_number, history)).encode()) % 20


class Ranks:
    """Keeps token ids and adapters' numbers in the pool's blocks, and samples a hash of all that a row reads."""

    def __init__(self, bench, adapters):
        self._bench, self._lengths = bench, {one.number: one.description.size // 10 for one in adapters if one}
        self._pool, self._runs, self._slots, self._previous, self._done = {}, {}, {}, [], 0
        self.replies = deque()

    def execute(self, step):
        for command in self._bench.sent[self._done :]:
            self._run(command)
        self._done, sequences, rows = len(self._bench.sent), step.forward.sequences, []
        for span in sequences.spans():
            for position, token in enumerate(sequences.tokens[span.rows], span.start):
                block = self._pool.setdefault(span.block_table[position // BLOCK_SIZE], {})
                block[position % BLOCK_SIZE] = token if token >= 0 else self._previous[-1 - token]
                rows.append((span, position))
        self._previous = [self._sample(*rows[row]) for row in step.forward.logits_indices]
        self.replies.append(self._previous)

    def _run(self, command):
        if isinstance(command, CopyBlocks):
            self._pool |= {new: dict(self._pool.get(old, {})) for old, new in command.moves.items()}
        elif isinstance(command, Stage):
            first = command.first_block
            self._runs[command.version] = range(first, first + self._lengths[command.version])
            self._pool |= {block: {"adapter": command.version} for block in self._runs[command.version]}
        elif isinstance(command, Commit):
            self._slots[command.adapter_slot] = command.version

    def _sample(self, span, position):
        number = self._slots.get(span.adapter_slot)
        assert all(self._pool[block] == {"adapter": number} for block in self._runs.get(number, ()))
        history = [self._pool[span.block_table[at // BLOCK_SIZE]][at % BLOCK_SIZE] for at in range(position + 1)]
        return next_token(number, history)


@pytest.mark.parametrize("seed", range(60))
def test_answers_are_those_of_each_request_alone_whenever_replies_come(seed):
    generator = random.Random(seed)
    bench = Bench(blocks=9, shared_blocks=5, max_tokens=generator.choice([50, 300]), max_seqs=5, max_loras=3)
    adapters = [None, adapter(10), adapter(10), adapter(20), adapter(40)]
    ranks, cases, prefix = Ranks(bench, adapters), {}, generator.choices(range(20), k=2 * BLOCK_SIZE)
    for _ in range(5000):
        if len(cases) < 12 and generator.random() < 0.3:
            version, prompt = generator.choice(adapters), prefix[: generator.choice([1, 30, 64, 100, 128])]
            scores = generator.choice([None, None, 0])
            request = bench.add(version, prompt, generator.randint(1, 70), [len(cases) % 3 - 1], prompt_logprobs=scores)
            cases[request] = version and version.number, prompt
        while generator.random() < 0.8 and (step := bench.scheduler.schedule()):
            ranks.execute(step)
        if ranks.replies and generator.random() < 0.7:
            bench.reply(*ranks.replies.popleft())
        if generator.random() < 0.5:
            bench.stage()
    for request, (number, prompt) in cases.items():
        alone = []
        while len(prompt + alone) < request.max_num_tokens and not request.stop_token_ids & set(alone):
            alone.append(next_token(number, prompt + alone))
        assert bench.sampled(request) == alone
        assert len(bench.outputs[request]) == len(alone) + request.num_prompt_logprobs
    assert bench.scheduler.kv_cache_manager.usage == 0
