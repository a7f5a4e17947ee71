"""The queue and the threads, divided among tenants."""

import asyncio
import random
import threading

import pytest

from tp_runtime.core.tenant import Tenant
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.server.shares import Claim, Shares
from tp_runtime.openai.server.threads import TenantThreads

TENANTS = [Tenant("a", 1), Tenant("b", 2), Tenant("c", 5)]


def flood(shares, tenant):
    claims = []
    with pytest.raises(ApiError, match="full"):
        while True:
            claims.append(Claim(shares, tenant).take(1))
    return claims


def test_a_tenant_alone_gets_everything_and_the_next_still_gets_its_share():
    shares = Shares(300, "full")
    first, second = (flood(shares, tenant) for tenant in TENANTS[:2])
    assert (len(first), len(second)) == (300, 200)
    for claim in first + second:
        claim.release()
    assert shares.total == 0 and not shares._held and not shares._weights


@pytest.mark.parametrize("seed", range(3))
def test_floods_settle_at_the_weights_and_never_refuse_a_quiet_tenant(seed):
    generator, shares, claims = random.Random(seed), Shares(160, "full"), []
    for _ in range(1500):
        for tenant in generator.sample(TENANTS, 3):
            claims += flood(shares, tenant)
        Claim(shares, Tenant("quiet", 0.001)).take(4).release()
        claims.pop(generator.randrange(len(claims))).release()
    assert [shares.held_by(tenant.name) for tenant in TENANTS] == pytest.approx([20, 40, 100], abs=1)


def test_the_ceiling_holds_however_many_tenants_come():
    shares = Shares(10, "full", ceiling=20)
    for name in range(100):
        flood(shares, Tenant(str(name)))
    assert shares.total == 20


def test_a_tenants_backlog_and_cancelled_jobs_hold_only_its_own_threads():
    threads, begun, release = TenantThreads("test", each=2), [], threading.Event()

    async def main():
        for _ in range(20):
            jobs = [
                asyncio.create_task(threads.run(TENANTS[0], lambda: begun.append(1) or release.wait())) for _ in "abc"
            ]
            assert await threads.run(TENANTS[1], abs, -1) == 1
            for job in jobs:
                job.cancel()
        release.set()
        assert await threads.run(TENANTS[0], abs, -1) == 1

    try:
        asyncio.run(asyncio.wait_for(main(), 60))
    finally:
        release.set()
    assert len(begun) == 2
