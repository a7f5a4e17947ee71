"""across_nodes.py MODEL ADAPTER: reports in lines of JSON, and waits in mid-generation for a line on stdin."""

import json
import logging
import sys
import time

import ray

from tests.support.faults import PHASES, sabotage, workload
from tp_runtime import LLM, ConfigError

logging.basicConfig()
logging.getLogger("tp_runtime").setLevel(logging.INFO)
model, adapter = sys.argv[1:]


def report(value):
    print(json.dumps(value), flush=True)


def pause():
    report([rank.node for rank in llm.ranks()])
    input()


with LLM(model, 2, max_num_batched_tokens=48, placement_timeout=300) as llm:
    llm.load_adapter("dora", adapter)
    with sabotage(PHASES["decode"], pause):
        report(workload(llm, ["dora"]))
    report([rank.node for rank in llm.ranks()])

    began = time.monotonic()
    try:
        LLM(model, 5, placement_timeout=1)
    except ConfigError as error:
        report([str(error), time.monotonic() - began])
    report([group["state"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"])
