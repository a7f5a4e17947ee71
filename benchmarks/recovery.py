"""Kills one of two ranks in mid-answer, and prints as JSON how long the stream pauses. The weights are random.

    python benchmarks/recovery.py HuggingFaceTB/SmolLM2-135M-Instruct --options '{"share_gpus": true}'

The ranks must be on this machine. `share_gpus` is for a machine with one GPU.
"""

import argparse
import itertools
import json
import os
import signal
import sys
import time

from tp_runtime import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--options", type=json.loads, default={}, help="options of LLM, as JSON")
    given = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"  # a pid from another node must not be killed here
    with LLM(given.model, 2, load_format="dummy", **given.options) as llm:
        victim = llm.ranks()[1]
        stream = llm.stream([1, 2, 3], SamplingParams(max_tokens=None, temperature=0, ignore_eos=True))
        list(itertools.islice(stream, 3))
        os.kill(victim.pid, signal.SIGKILL)
        times = [time.perf_counter()]
        for _ in stream:
            times.append(time.perf_counter())
            if llm.ranks()[1].pid != victim.pid:
                break
        else:
            sys.exit("the answer ended before the rank died")
    print(json.dumps({"device": victim.device, "pause_s": round(times[-1] - times[0], 1)}))


if __name__ == "__main__":
    main()
