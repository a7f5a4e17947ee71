from collections import Counter

from tp_runtime.core.routing import Router


def route(router, adapters, loads):
    chosen = []
    for adapter in adapters:
        chosen.append(router.choose(adapter, loads))
        loads[chosen[-1]] += 1
    return chosen


def test_base_requests_even_out_the_load():
    loads = {0: 5, 1: 0, 2: 1}
    route(Router(3, 4), [None] * 9, loads)
    assert loads == {0: 5, 1: 5, 2: 5}


def test_each_adapter_stays_with_one_group():
    adapters = list(range(8)) * 20
    chosen = route(Router(2, 4), adapters, {0: 0, 1: 0})
    assert len(set(zip(adapters, chosen, strict=True))) == 8
    assert Counter(chosen) == {0: 80, 1: 80}


def test_a_popular_adapter_spreads():
    assert Counter(route(Router(2, 4), [1] * 100, {0: 0, 1: 0})) == {0: 50, 1: 50}


def test_an_evicted_adapter_goes_where_there_is_least_to_do():
    router = Router(2, 1)
    assert router.choose(1, {0: 0}) == 0
    assert router.choose(1, {0: 1, 1: 0}) == 0
    assert router.choose(2, {0: 0}) == 0
    assert router.choose(1, {0: 1, 1: 0}) == 1
