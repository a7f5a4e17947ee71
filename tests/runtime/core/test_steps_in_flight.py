"""The scheduler runs one step ahead of the ranks, and names the tokens that they have yet to report."""

import random
import zlib
from collections import deque

import pytest

from tests.support.scheduling import Bench, adapter
from tp_plugins.batch import BLOCK_SIZE
from tp_runtime import TpRuntimeError
from tp_runtime.core.request import RequestStatus
from tp_workers.protocol.adapter_messages import Commit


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
    """Keeps token ids where a KV cache would be, and samples a hash of all that a row attends to."""

    def __init__(self, bench):
        self._bench, self._kv_cache, self._previous, self.replies = bench, {}, [], deque()

    def execute(self, step):
        sequences, results = step.forward.sequences, []
        commits = {one.adapter_slot: one.version for one in self._bench.sent if isinstance(one, Commit)}
        for span in sequences.spans():
            places = [(block, offset) for block in span.block_table for offset in range(BLOCK_SIZE)]
            for position, token in enumerate(sequences.tokens[span.rows], span.start):
                self._kv_cache[places[position]] = token if token >= 0 else self._previous[-1 - token]
                results.append((commits.get(span.adapter_slot), places[: position + 1]))
        rows = [results[row] for row in step.forward.logits_indices]
        self._previous = [next_token(number, [self._kv_cache[at] for at in seen]) for number, seen in rows]
        self.replies.append(self._previous)


@pytest.mark.parametrize("seed", range(30))
def test_answers_are_those_of_each_request_alone_whenever_replies_come(seed):
    generator = random.Random(seed)
    bench, adapters = Bench(blocks=7, max_tokens=50, max_seqs=5, max_loras=2), [None, adapter(), adapter(), adapter()]
    ranks, cases, prefix = Ranks(bench), {}, generator.choices(range(20), k=2 * BLOCK_SIZE)
    while len(cases) < 12 or not all(request.is_finished for request in cases):
        if len(cases) < 12 and generator.random() < 0.3:
            version, prompt = generator.choice(adapters), [*prefix[: generator.randrange(len(prefix))], 1]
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
    assert bench.scheduler.kv_cache_manager.num_free_blocks == 7
