"""Tenants share the ranks by weight. Everything is counted in steps and tokens."""

import itertools
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.support.scheduling import Bench, adapter
from tests.support.simulated_ranks import MODELS, Ranks, hashed, visible
from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.metadata import Limits
from tp_runtime import TpRuntimeError
from tp_runtime.core.adapter_turns import TURN
from tp_runtime.core.admission import PATIENCE
from tp_runtime.core.fair_queue import DECODE_WORK
from tp_runtime.core.request import Request, RequestStatus
from tp_runtime.core.step_budget import TARGET_SECONDS, StepBudget
from tp_runtime.core.tenant import Tenant

LOUD, QUIET = Tenant("loud"), Tenant("quiet")
FIRST_TOKENS = itertools.count(100)


def fresh(length):
    """A prompt that the prefix cache has not seen."""
    return [next(FIRST_TOKENS)] + [1] * (length - 1)


def steps_until(bench, done, limit=2000):
    for steps in range(limit):
        if done():
            return steps
        bench.step()
    raise AssertionError(f"not done after {limit} steps")


@dataclass
class Client:
    """Keeps a number of requests unfinished, and counts the work that they have been given."""

    tenant: Tenant
    tokens_in: int
    tokens_out: int
    depth: int
    adapters: tuple = (None,)
    requests: list = field(default_factory=list)
    finished_work: int = 0

    def refill(self, bench, generator):
        self.finished_work += sum(work(one) for one in self.requests if one.is_finished)
        self.requests = [one for one in self.requests if not one.is_finished]
        while len(self.requests) < self.depth:
            tokens_in, tokens_out = (
                generator.randint(-(-most // 2), most) for most in (self.tokens_in, self.tokens_out)
            )
            version = generator.choice(self.adapters)
            self.requests.append(bench.add(version, fresh(tokens_in), tokens_out, tenant=self.tenant, temperature=0))

    @property
    def work(self):
        return self.finished_work + sum(map(work, self.requests))


def work(request):
    outputs = request.num_tokens - request.num_prompt_tokens
    return request.num_prompt_tokens + DECODE_WORK * outputs if outputs else 0


def serve(bench, clients, generator, steps):
    """The work that each client gets."""
    before = [client.work for client in clients]
    for _ in range(steps):
        for client in clients:
            client.refill(bench, generator)
        bench.step()
        bench.outputs.clear()
    return [client.work - start for client, start in zip(clients, before, strict=True)]


SCARCE = {  # the bench, and the most tokens in and out that a client may choose
    "seats": (dict(blocks=4096, max_seqs=12), (8, 60), (20, 200)),
    "seats, for answers with no end": (dict(blocks=4096, max_seqs=7), (8,), (20000,)),
    "step tokens": (dict(blocks=4096, max_tokens=64, max_seqs=12), (100, 1000), (1, 4)),
    "seats or step tokens": (dict(blocks=4096, max_tokens=64, max_seqs=12), (4, 400), (2, 100)),
    "KV blocks": (dict(blocks=40, max_seqs=16), (150, 400), (30, 120)),
    "adapter slots": (dict(blocks=4096, max_seqs=12, max_loras=2), (8, 60), (20, 60)),
}


@pytest.mark.parametrize(("scarce", "seed"), [*itertools.product(SCARCE, range(3)), ("adapter slots", 3)])
def test_shares_of_the_work_follow_the_weights(scarce, seed):
    generator, (options, tokens_in, tokens_out) = random.Random(seed), SCARCE[scarce]
    bench, clients = Bench(**options), []
    for index in range(2 + seed % 3):
        tenant, sizes = (
            Tenant(str(index), generator.choice([0.5, 1, 2, 3])),
            map(generator.choice, (tokens_in, tokens_out)),
        )
        clients.append(Client(tenant, *sizes, depth=generator.choice([16, 40])))
        if "max_loras" in options:
            clients[-1].adapters = [adapter() for _ in range(generator.choice([1, 3]))]
        serve(bench, clients, generator, 100)  # those that came first have the batch
    serve(bench, clients, generator, 500)
    given, weights = serve(bench, clients, generator, 3000), [client.tenant.weight for client in clients]
    assert [one / sum(given) for one in given] == pytest.approx([one / sum(weights) for one in weights], rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_nobody_starves_beside_endless_streams_of_requests(seed):
    generator = random.Random(seed)
    bench = Bench(blocks=24, shared_blocks=8, max_tokens=128, max_seqs=6, max_loras=generator.choice([1, 2, 4]))
    clients = [
        Client(Tenant(str(index), 3), generator.choice([4, 200]), generator.choice([2, 600]), 8, (None, adapter()))
        for index in range(3)
    ]
    serve(bench, clients, generator, 50)
    large = bench.add(
        adapter(generator.choice([10, 80])), fresh(generator.choice([1, 14 * BLOCK_SIZE])), 20, tenant=QUIET
    )
    old = [large, *(one for client in clients for one in client.requests[:1])]
    for _ in range(300):
        serve(bench, clients, generator, 50)
        if all(one.num_tokens == one.max_num_tokens for one in old):
            return
    raise AssertionError("a request starves")


@pytest.mark.parametrize("seed", range(10))
def test_no_seat_or_token_idles_while_a_request_could_use_it(seed):
    generator, bench = random.Random(seed), Bench(blocks=4096, max_tokens=64, max_seqs=8)
    scheduler, tenants = bench.scheduler, [Tenant(str(weight), weight) for weight in (0.01, 1, 100)]
    for _ in range(600):
        for _ in range(generator.choice([0] * 30 + [1, 1, 12])):
            prompt, tokens = fresh(generator.choice([1, 200])), generator.choice([1, 10, 100])
            bench.add(None, prompt, tokens, tenant=generator.choice(tenants))
        step = scheduler.schedule()
        assert bool(step) == bool(scheduler.unfinished_requests())
        if step and len(step.forward.sequences.tokens) < 64:
            assert not scheduler.waiting or len(scheduler.running) == 8
            assert len(step.forward.logits_indices) == len(scheduler.running)
        if step:
            bench.reply(*[7] * len(step.forward.logits_indices))


@pytest.mark.parametrize("seed", range(30))
def test_preemption_changes_no_answer(seed):
    generator = random.Random(seed)
    groups, max_tokens = generator.choice(list(MODELS.values())), generator.choice([5, 50, 300])
    blocks = Limits(max_tokens, 1, cache_groups=groups).max_blocks(228) * generator.choice([1, 2, 6]) + 5
    bench = Bench(blocks, max_tokens, max_seqs=5, max_loras=2, shared_blocks=5, cache_groups=groups)
    adapters = [None, adapter(10, "a"), adapter(10, "b"), adapter(20, "c"), adapter(40, "d")]
    tenants = generator.choice([[None], [Tenant("x", 0.2), Tenant("y"), Tenant("z", 5)]])
    ranks, cases, prefix = Ranks(bench, groups, adapters), {}, generator.choices(range(20), k=2 * BLOCK_SIZE)
    while len(cases) < 16 or bench.scheduler.unfinished_requests():
        if len(cases) < 16 and generator.random() < 0.1:
            version, prompt = generator.choice(adapters), prefix[: generator.choice([1, 30, 64, 100, 128])]
            request = bench.add(version, prompt, generator.randint(1, 100), (), generator.choice(tenants), False)
            cases[request] = version and version.number, prompt
        if generator.random() < 0.005 and (unfinished := bench.scheduler.unfinished_requests()):
            bench.scheduler.finish_request(generator.choice(unfinished), TpRuntimeError("cancelled"))
        while step := bench.scheduler.schedule():
            ranks.execute(step)
        assert bench.scheduler.expects_reply or not bench.scheduler.unfinished_requests()
        if ranks.replies:
            bench.reply(*ranks.replies.popleft())
        if generator.random() < 0.5:
            bench.stage()
    for request, (number, prompt) in cases.items():
        answer = bench.sampled(request)
        assert answer == [hashed(visible(groups, number, bytes(prompt + answer[:at]))) for at in range(len(answer))]
        assert len(prompt + answer) == request.max_num_tokens or bench.outputs[request][-1].error
    assert bench.scheduler.kv_cache_manager.usage == bench.scheduler.waiting.num_tenants == 0


@pytest.mark.parametrize(
    ("options", "length"),
    [(dict(blocks=4096, max_seqs=16), 1), (dict(blocks=32), 200), (dict(blocks=4096, max_seqs=16, max_tokens=16), 1)],
    ids=["seats", "KV blocks", "seats and step tokens"],
)
@pytest.mark.parametrize("named", [True, False])
def test_a_quiet_tenant_does_not_wait_for_long_answers(options, length, named):
    bench = Bench(**options)
    loud, quiet = (dict(tenant=one) if named else dict(offline=False) for one in (LOUD, QUIET))
    for _ in range(128):
        bench.add(None, fresh(length), 1000, **loud)
    for _ in range(10):
        bench.step()
    request = bench.add(adapter(), fresh(length), 8, **quiet)
    assert steps_until(bench, lambda: request.is_finished) == 1 + 8  # a step for its adapter to come


def test_a_newcomer_takes_its_share_of_the_seats_and_no_more():
    bench, heavy = Bench(blocks=4096, max_seqs=16), Tenant("heavy", 3)
    for tenant in (LOUD, heavy):
        for _ in range(100):
            bench.add(tokens=1000, tenant=tenant)
        for _ in range(5):
            bench.step()
    assert Counter(request.tenant for request in bench.scheduler.running) == {LOUD: 4, heavy: 12}
    for _ in range(500):
        bench.step()
    assert bench.scheduler.num_preemptions == 12


def test_a_short_prompt_does_not_wait_for_another_tenants_long_one():
    bench = Bench(blocks=4096, max_tokens=256)
    bench.add(prompt=fresh(30000), tenant=LOUD)
    bench.step()
    assert bench.run(prompt=fresh(200), tenant=QUIET) == 256


@pytest.mark.parametrize(("named", "num_popular", "overtakes"), [(False, 3, False), (False, 9, True), (True, 3, True)])
def test_a_short_burst_of_adapters_goes_in_order_of_arrival(named, num_popular, overtakes):
    bench, popular, rare = Bench(blocks=200, max_tokens=256), adapter(name="popular"), adapter(name="rare")
    bench.run(popular), bench.run(rare)
    *_, last = (
        bench.add(popular, fresh(128), 50, tenant=LOUD if named else None, offline=False) for _ in range(num_popular)
    )
    late = bench.add(rare, fresh(256), 50, tenant=QUIET if named else None, offline=False)
    bench.step(), bench.step()
    assert bool(bench.sampled(late)) == overtakes != bool(bench.sampled(last))


@pytest.mark.parametrize(("length", "overtakes"), [(100, True), (400, False)])
def test_in_a_burst_a_short_prompt_overtakes_a_long_one_that_has_not_waited(length, overtakes):
    bench, first, second = Bench(blocks=200, max_tokens=512), adapter(name="first"), adapter(name="second")
    bench.run(first), bench.run(second)
    long = bench.add(first, fresh(1200), 50, offline=False)
    bench.step()
    late = bench.add(second, fresh(length), 50, offline=False)
    bench.step()
    assert bool(bench.sampled(late)) == overtakes and not bench.sampled(long)


def test_when_kv_blocks_run_out_the_tenant_that_holds_most_gives_way():
    bench = Bench(blocks=12)
    for _ in range(5):
        bench.add(prompt=fresh(60), tokens=300, tenant=LOUD)
    bench.step()
    newest = bench.add(prompt=fresh(60), tokens=150, tenant=QUIET)
    steps_until(bench, lambda: newest.is_finished)
    assert bench.scheduler.num_preemptions > 0 == newest.num_preempted_tokens


def test_a_tenant_cannot_keep_every_adapter_slot():
    bench = Bench(blocks=4096, max_loras=4)
    for _ in range(50):
        bench.add(adapter(), tokens=1000, tenant=LOUD)
    for _ in range(5):
        bench.step()
    assert bench.run(adapter(), tokens=8, tenant=QUIET) and bench.scheduler.waiting.num_steps <= 4 + 1 + 8
    assert bench.scheduler.num_preemptions == 1


def test_tenants_take_turns_at_one_adapter_slot():
    bench = Bench(blocks=4096, max_loras=1)
    requests = [bench.add(adapter(name=name), tokens=1000, offline=False) for name in "ab"]
    assert steps_until(bench, lambda: requests[1].status is RequestStatus.RUNNING) <= TURN + PATIENCE
    steps_until(bench, lambda: any(request.is_finished for request in requests), 3000)
    assert min(request.num_tokens for request in requests) > 800 and bench.scheduler.num_preemptions <= 1000 / TURN


def test_a_wait_for_an_adapter_slot_does_not_hold_up_another_tenants_resident_adapter():
    bench, resident = Bench(blocks=4096, max_loras=2), adapter()
    bench.add(resident, tokens=1000, tenant=QUIET)
    for _ in range(3):
        bench.add(adapter(), tokens=1000, tenant=LOUD)
    for _ in range(2 * PATIENCE):
        bench.step()
    later = [bench.add(resident, tokens=1000, tenant=QUIET) for _ in range(20)]
    bench.step()
    assert {request.status for request in later} == {RequestStatus.RUNNING}


def test_time_alone_is_no_debt_and_time_away_is_no_credit():
    generator, bench = random.Random(0), Bench(blocks=4096, max_seqs=8)
    early, late = Client(LOUD, 40, 20, 16), Client(QUIET, 40, 20, 16)
    serve(bench, [early], generator, 2000)
    given = serve(bench, [early, late], generator, 300)
    assert given[0] == pytest.approx(given[1], rel=0.1)


def test_a_tenant_earns_no_credit_while_it_waits_for_its_own_adapter_slot():
    generator, bench = random.Random(0), Bench(blocks=4096, max_seqs=8, max_loras=1)
    steady, flood = Client(QUIET, 40, 20, 16), Client(LOUD, 40, 20, 16)
    for _ in range(2):
        bench.add(adapter(), tokens=10000, tenant=LOUD)
    serve(bench, [steady], generator, 1000)
    given = serve(bench, [steady, flood], generator, 400)
    assert given[0] > 0.9 * given[1]


@pytest.mark.parametrize("options", [dict(blocks=4096), dict(blocks=200)], ids=["seats", "KV blocks"])
def test_tenants_that_keep_waiting_seldom_preempt_each_other(options):
    generator, bench = random.Random(0), Bench(max_tokens=2048, max_seqs=32, **options)
    clients = [Client(Tenant(str(index), 1 + index), 1000, 128, 40) for index in range(3)]
    serve(bench, clients, generator, 200)
    before = bench.tokens_run
    useful = sum(serve(bench, clients, generator, 1500))
    assert bench.tokens_run - before < useful


def test_an_offline_job_runs_in_order_of_arrival_whatever_its_adapters():
    bench, adapters = Bench(blocks=4096, max_seqs=4), [adapter(name=name) for name in "ab"]
    requests = [bench.add(version, tokens=50) for version in adapters for _ in range(8)]
    steps_until(bench, lambda: requests[-1].is_finished)
    assert list(bench.outputs) == requests and bench.scheduler.num_preemptions == 0


@pytest.mark.parametrize(
    ("named", "company", "short"), [(False, False, False), (False, True, True), (True, False, True)]
)
def test_steps_are_short_where_another_tenant_may_come(named, company, short):
    bench, now = Bench(blocks=4096, max_tokens=8192), [0.0]
    bench.scheduler.step_budget = StepBudget(lambda: now[0])
    for _ in range(100):
        bench.add(prompt=fresh(1024), tenant=LOUD if named else None)
    if company:
        bench.add(offline=False)
    for _ in range(10):
        forward = bench.scheduler.schedule().forward
        now[0] += (seconds := len(forward.sequences.tokens) * 25e-6)
        bench.reply(*[7] * len(forward.logits_indices))
    assert (seconds < 2 * TARGET_SECONDS) == short
    bench.scheduler.schedule()
    assert bench.scheduler.delay() == pytest.approx(0.7 * seconds if short else 0, rel=0.05)  # of the step after it


def test_prefixes_are_shared_only_within_a_tenant_and_a_salt():
    bench, prompt, computed = Bench(), fresh(2 * BLOCK_SIZE + 5), []
    scopes = [(None, None), (LOUD, None), (QUIET, None), (None, "loud"), (None, ""), (LOUD, "x"), (Tenant("loudx"), "")]
    for tenant, salt in 2 * scopes:
        before, request = bench.tokens_run, bench.add(prompt=prompt, tenant=tenant)
        request.cache_salt = salt
        bench.step()
        computed.append(bench.tokens_run - before)
    assert computed == [133] * len(scopes) + [5] * len(scopes)


@pytest.mark.parametrize("num_tenants", [1, 100])
def test_a_cancel_takes_the_same_work_however_long_the_queue(num_tenants, monkeypatch):
    monkeypatch.setattr(Request, "__eq__", lambda self, other: self is other)  # so that a search in C makes calls too

    def calls_each(count):
        bench, calls = Bench(), itertools.count()
        requests = [bench.add(tenant=Tenant(str(index % num_tenants))) for index in range(count)]
        sys.setprofile(lambda *event: next(calls))
        try:
            for request in reversed(requests):
                bench.scheduler.finish_request(request, TpRuntimeError("cancelled"))
        finally:
            sys.setprofile(None)
        assert not bench.scheduler.waiting
        return next(calls) / count

    assert calls_each(3000) < 1.1 * calls_each(300)
