from collections import Counter

from tp_runtime.core.routing import LOAD_COST
from tp_runtime.ray.router import choose

IDLE = dict.fromkeys("abc", 0)


def reports(**models):
    return {replica: {"ready": True, "models": ["base", *models.get(replica, ())]} for replica in IDLE}


def test_an_adapter_stays_with_its_holder_until_that_is_much_busier():
    for holder in IDLE:
        stats = reports(**{holder: ["sql"]})
        assert choose("sql", IDLE | {holder: LOAD_COST - 1}, stats) == holder
        assert choose("sql", IDLE | {holder: LOAD_COST + 1}, stats) != holder


def test_new_adapters_spread_and_each_keeps_to_one_replica_before_any_report():
    chosen = {name: choose(name, IDLE, reports()) for name in map(str, range(300))}
    assert min(Counter(chosen.values())[replica] for replica in IDLE) > 70
    assert all(choose(name, IDLE | {replica: 3}, reports()) == replica for name, replica in chosen.items())


def test_the_base_model_and_requests_with_no_model_go_to_the_least_busy():
    for idlest in IDLE:
        loads = dict.fromkeys(IDLE, 1) | {idlest: 0}
        assert [choose(model, loads, reports()) for model in ("base", "")] == [idlest, idlest]


def test_a_replica_that_is_replacing_its_ranks_is_used_only_if_all_are():
    stats = reports(a=["sql"])
    stats["a"]["ready"] = stats["b"]["ready"] = False
    assert choose("sql", IDLE | {"c": 100}, stats) == "c"
    stats["c"]["ready"] = False
    assert choose("sql", IDLE, stats) == "a"
