"""An `LLM` in its caller's placement group."""

import os

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from scenario import facts, live_groups, raises, run_example, wait_until, wait_until_all_is_free

import tp_runtime
from tp_runtime import ConfigError, SamplingParams

MODEL, DORA = facts.model, facts.adapters["dora"]


@ray.remote
class Caller:
    def open(self, *arguments, **options):
        self.llm = tp_runtime.LLM(MODEL, *arguments, engine="cpu", **options)
        self.llm.load_adapter("dora", DORA)

    def answer(self, kill_a_rank=False):
        if kill_a_rank:
            os.kill(self.llm.ranks()[-1].pid, 9)
        return self.llm.generate("Hello", SamplingParams(max_tokens=8, temperature=0), "dora")[0].text

    def close(self):
        self.llm.close()

    def devices(self, **options):
        """The GPUs are only logical, so the ranks' actors are placed and asked, and load no model."""
        from tp_runtime.executor.launchers import make_launcher
        from tp_runtime.options import Options
        from tp_workers.actor import _device

        group = (launcher := make_launcher(Options.parse(options)))._callers_group
        actors = [launcher._create_actor(group.placement, claim) for claim in group.claims]
        found = ray.get([actor.__ray_call__.remote(lambda _: _device().index) for actor in actors])
        launcher.close()
        return found

    def gpu(self):
        return int(ray.get_runtime_context().get_accelerator_ids()["GPU"][0]) - 100


def caller_in(group, index=0, **needs):
    return Caller.options(
        **{"num_cpus": 0} | needs, scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)
    ).remote()


def free_cpus(group, index):
    return round(ray.available_resources().get(f"CPU_group_{index}_{group.id.hex()}", 0), 2)


def a_group_that_has_the_whole_cluster():
    group = placement_group([{"CPU": 1}, {"CPU": 1}, {"CPU": 10}])
    caller = caller_in(group, num_cpus=1)
    ray.get(caller.open.remote(2))
    assert ray.get(caller.answer.remote()) == facts.hello["dora"]
    assert ray.get(caller.answer.remote(kill_a_rank=True)) == facts.hello["dora"]
    ray.get(caller.close.remote())
    assert len(live_groups()) == 1

    ray.get(caller.open.remote(data_parallel_size=2, placement_group_bundle_indices=[2, 1]))
    wait_until(lambda: [free_cpus(group, index) for index in range(3)] == [0, 0.99, 9])
    ray.get(caller.close.remote())

    for indices, problem in [
        ([1], "a bundle for each of the 2 ranks"),
        ([1, 3], "out of range: the placement group has 3 bundles"),
        ([1, 1], "puts 2 ranks in bundle 1, which has 1 CPUs"),
        ([0, 0], "puts 2 ranks in bundle 0"),
    ]:
        with raises(ConfigError, problem):
            ray.get(caller.open.remote(2, placement_group_bundle_indices=indices))
    with raises(ConfigError, "the caller's placement group has no room for 1 ranks: its bundles have [0, "):
        ray.get(caller.open.remote(placement_group_bundle_indices=[0], placement_timeout=1))
    remove_placement_group(group)


def a_group_with_room_for_the_caller_alone():
    group = placement_group([{"CPU": 1}])
    caller = caller_in(group, num_cpus=1)
    ray.get(caller.open.remote())
    assert len(live_groups()) == 2
    remove_placement_group(group)


def gpus_that_a_trainer_shares():
    group = placement_group([{"GPU": 1}] * 4)
    trainers = {index: caller_in(group, index, num_gpus=0.8) for index in (3, 1)}
    theirs = ray.get([trainer.gpu.remote() for trainer in trainers.values()])
    others = ray.get(trainers[3].devices.remote(tensor_parallel_size=2))
    assert sorted(others + theirs) == [0, 1, 2, 3]
    assert ray.get(trainers[3].devices.remote(tensor_parallel_size=2, placement_group_bundle_indices=[3, 1])) == theirs
    remove_placement_group(group)


assert run_example("ray_placement_group")[-1] == f"rollout: {facts.hello['dora']!r}"
a_group_that_has_the_whole_cluster()
a_group_with_room_for_the_caller_alone()
gpus_that_a_trainer_shares()
wait_until_all_is_free()
