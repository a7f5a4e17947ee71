"""Answers the rows of a Ray dataset on 2 ranks, each row with its own adapter.

python examples/ray_data.py MODEL ADAPTER_FOLDER cuda|cpu, on a node of a running Ray cluster.
"""

import os
import sys

import ray

from tp_runtime import SamplingParams
from tp_runtime.ray.data import generate


def main(model, adapter, engine):
    ray.init("auto", ignore_reinit_error=True)
    rows = ray.data.from_items([{"prompt": "Hello", "adapter": name} for name in (None, "mine", "missing")])
    answers = generate(
        rows,
        model,
        SamplingParams(max_tokens=8, temperature=0),
        adapters={"mine": os.path.abspath(adapter)},
        tensor_parallel_size=2,
        engine=engine,
    )
    for row in answers.take_all():
        print(f"{row['adapter']}: {row['error'] or row['generated_text']!r}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
