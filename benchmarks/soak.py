"""Kills ranks at random while a tiny float32 model works, and compares every answer with an undisturbed run's.

python -m benchmarks.soak --kills 50        # from the repository's root, with the `test` extra
"""

import argparse
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support.faults import PHASES, running, sabotage, strike, workload
from tests.support.models import Zoo
from tp_runtime import LLM

ROUNDS = 8  # different sets of prompts
TOKENS = 12


def soak(llm: LLM, adapters: dict[str, Path], kills: int, generator: random.Random) -> tuple[int, int, set[int]]:
    """Gives the number of rounds, how many of them differed, and every rank's pid."""

    def run(salt: int) -> dict:
        for name, folder in adapters.items():
            llm.load_adapter(name, folder, replace=True)
        return workload(llm, list(adapters), salt, TOKENS)

    expected = [run(salt) for salt in range(ROUNDS)]
    core, ranks = llm._engine.core_client.cores[0], len(llm.ranks())
    pids: set[int] = set()
    phases: Counter[str] = Counter()
    rounds = wrong = 0

    def should_kill(command: object) -> bool:
        phase = next((name for name, holds in PHASES.items() if holds(command)), "other")
        fresh = core.healthy and core.num_restarts == phases.total()  # one kill for each set of ranks
        if chosen := fresh and phases.total() < kills and generator.random() < 0.08:
            phases[phase] += 1
        return chosen

    def kill() -> None:
        time.sleep(generator.uniform(0, 0.003))  # somewhere inside the step
        pids.update(rank.pid for rank in llm.ranks())
        strike(llm, generator.randrange(ranks))

    with sabotage(should_kill, kill, times=kills):
        while core.num_restarts < kills:
            wrong += run(rounds % ROUNDS) != expected[rounds % ROUNDS]
            rounds += 1
            print(f"round {rounds}: {core.num_restarts} restarts, {wrong} rounds differ", file=sys.stderr)
    print(f"{phases.total()} kills: {dict(phases)}")
    return rounds, wrong, pids | {rank.pid for rank in llm.ranks()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("tp_runtime").setLevel(logging.ERROR)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        zoo = Zoo(Path(folder))
        options = dict(engine="cpu", max_num_batched_tokens=48, max_restarts=10, progress=False)
        with LLM(zoo.model("llama"), arguments.ranks, **options) as llm:
            rounds, wrong, pids = soak(llm, zoo.adapters("llama"), arguments.kills, random.Random(arguments.seed))
    left = running(pids | {child.pid for child in psutil.Process().children(recursive=True)})
    print(f"{rounds} rounds of 5 requests, {wrong} of them differ; {len(left)} processes left")
    print(f"{time.monotonic() - began:.0f} s")
    sys.exit(1 if wrong or left else 0)


if __name__ == "__main__":
    main()
