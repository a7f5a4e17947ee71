"""A rollout actor whose 2 ranks share their bundles with a trainer's workers, as RL frameworks place them.

python examples/ray_placement_group.py MODEL ADAPTER_FOLDER cuda|cpu, on a node of a running Ray cluster.
"""

import os
import sys

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import tp_runtime


@ray.remote
class Trainer:
    def node(self):
        return ray.util.get_node_ip_address()


@ray.remote(num_cpus=0)
class Rollout:
    def __init__(self, model, engine):
        self.llm = tp_runtime.LLM(model, 2, engine=engine, placement_group_bundle_indices=[0, 1])

    def generate(self, prompt, adapter):
        self.llm.load_adapter("policy", adapter, replace=True)
        return self.llm.generate(prompt, tp_runtime.SamplingParams(max_tokens=8, temperature=0), "policy")[0].text


def main(model, adapter, engine):
    ray.init("auto", ignore_reinit_error=True)
    kind = "CPU" if engine == "cpu" else "GPU"
    group = placement_group([{kind: 1}] * 2)
    most = {"num_cpus": 0, f"num_{kind.lower()}s": 0.9}
    trainers = [
        Trainer.options(**most, scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
        for index in range(2)
    ]
    print("trainers on", ray.get([trainer.node.remote() for trainer in trainers]))
    rollout = Rollout.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote(model, engine)
    print("rollout:", repr(ray.get(rollout.generate.remote("Hello", os.path.abspath(adapter)))))
    remove_placement_group(group)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
