"""A job for `ray submit` or `ray job submit`. It prints one line of JSON for each answer.

    ray submit cluster/ray-cluster.yaml cluster/job.py -- MODEL -tp 2 --adapter sql=PATH --prompt SELECT

`ray submit` uploads this file and nothing else, so it imports only what the cluster has installed.
"""

import argparse
import json
import logging
import sys

from tp_runtime import LLM, SamplingParams, TpRuntimeError


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer each prompt with the base model and with each adapter.")
    parser.add_argument("model", help="a hub id, or a folder on the head node")
    parser.add_argument("--prompt", action="append", required=True, help="may be repeated")
    parser.add_argument("--adapter", action="append", default=[], metavar="NAME=PATH", help="may be repeated")
    parser.add_argument("-tp", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument("-dp", "--data-parallel-size", type=int, default=1)
    parser.add_argument("--engine", default="auto", help="give cuda if the GPU nodes may not have joined yet")
    parser.add_argument("--placement-timeout", type=float, default=600, help="seconds to wait for nodes")
    parser.add_argument("--max-tokens", type=int, default=64)
    options = vars(parser.parse_args())
    prompts, adapters = options.pop("prompt"), dict(given.partition("=")[::2] for given in options.pop("adapter"))
    if not all(adapters) or not all(adapters.values()):
        parser.error("--adapter takes NAME=PATH")
    params = SamplingParams(max_tokens=options.pop("max_tokens"), temperature=0)

    work = [(prompt, name) for prompt in prompts for name in (None, *adapters)]
    with LLM(**options) as llm:
        for name, path in adapters.items():
            llm.load_adapter(name, path)
        answers = llm.generate([prompt for prompt, _ in work], params, [name for _, name in work])
    for (prompt, name), answer in zip(work, answers, strict=True):
        print(json.dumps({"prompt": prompt, "adapter": name, "text": answer.text}))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tp_runtime").setLevel(logging.INFO)
    try:
        main()
    except TpRuntimeError as error:
        sys.exit(f"error: {error}")
