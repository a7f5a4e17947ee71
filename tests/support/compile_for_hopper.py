"""Compiles a model's kernels for sm_90 on a machine with no GPU, and prints each one's name and shared memory.

python -m tests.support.compile_for_hopper MODEL [OPTIONS AS JSON], without TRITON_INTERPRET.
"""

import dataclasses
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.local import LocalRank
from tp_plugins.batch import Sequences
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.launcher import Launcher
from tp_plugins.sampling import TopKTopPSample


class Hopper:
    """As much of a driver as the compiler asks for."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@dataclasses.dataclass(frozen=True)
class Reporting(Launcher):
    def __call__(self, kernel, grid, *arguments, **constants):
        if 0 not in grid:
            compiled = kernel.warmup(*arguments, grid=grid, PDL=True, launch_pdl=True, **constants)
            assert compiled.asm["cubin"]
            print(compiled.name, compiled.metadata.shared)


def main(model, options="{}"):
    triton.runtime.driver.set_active(Hopper())
    rank = LocalRank(
        model, torch.device("cpu"), **{"dtype": "bfloat16", "max_num_batched_tokens": 1024} | json.loads(options)
    )
    for tokens, general in ((1, False), (64, False), (64, True), (1024, False), (1024, True)):
        batch = rank.metadata_builder.build(
            Sequences([0], [1], [0], [0], [[0]]), rank.metadata_builder.capacity(tokens, tokens > 64)
        )
        batch = dataclasses.replace(batch, general=general, launcher=Reporting(pdl=True, compile_only=True))
        (hidden,) = rank.program("cuda")(batch, batch.tokens)
    (logits,) = rank.program("cuda", "adapted_head")(batch, hidden)
    ArgmaxReduce().run(batch, {"summaries": PartialArgmax(0, 32).run(batch, {"logits": logits})[0][None]})
    TopKTopPSample().run(
        batch, {"logits": logits.float(), "settings": torch.empty(len(logits), 4, dtype=torch.float64)}
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
