"""MPI's processes outlive an `LLM`, so closing it must free their memory."""

import json
import sys

from tests.support.sandbox import need

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
LOOPBACK = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]


def test_a_closed_llm_leaves_no_tensors_and_another_can_follow(sandbox, zoo):
    need("mpirun")
    driver = ["tests/cluster/drivers/mpi_reopen.py", zoo.model("llama"), zoo.adapters("llama")["dora"], "cpu"]
    first, second = json.loads(sandbox.run(*MPIRUN, *LOOPBACK, "-n", 2, sys.executable, *driver).stdout)
    assert first["tokens"] == second["tokens"]
    assert first["closed"] == second["closed"] < first["open"] / 1000
