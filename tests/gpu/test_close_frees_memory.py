"""Under MPI a rank's process outlives its `LLM`, and must give back the GPU's memory by itself."""

import json
import os
import subprocess
import sys

import msgspec
import pytest
import torch

from tests.support.models import SMOL, write_adapter
from tests.support.sandbox import ROOT, SOURCES
from tp_runtime import LLM, SamplingParams

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(420)]
LEFT_OVER = 64 << 20  # bytes; the weights alone are 270 MB
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])]),
    "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self",
}  # fmt: skip
RANK = """
import sys, msgspec, torch
from tp_workers.protocol.channel import Endpoint
from tp_workers.worker import Worker, WorkerContext

rank, device, endpoint = sys.argv[1:]
worker = Worker(WorkerContext(int(rank), "here", torch.device(device)), msgspec.json.decode(endpoint, type=Endpoint))
worker.serve()
before = torch.cuda.memory_reserved()
worker.close()
print(before, torch.cuda.memory_reserved())
"""


class ProcessLauncher:
    """Ranks that end as MPI's do, for a machine with no mpirun."""

    host, replaces_ranks = None, False

    def __init__(self, devices):
        self.device, self._devices, self._processes, self.printed = devices[0].partition(":")[0], devices, [], []

    def start(self, endpoint, died, check):
        for rank, device in enumerate(self._devices):
            command = [sys.executable, "-c", RANK, str(rank), device, msgspec.json.encode(endpoint).decode()]
            environment = ENVIRONMENT | {"NCCL_HOSTID": f"rank-{rank}"}  # so that they may share a card
            self._processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))

    def stop(self):
        processes, self._processes = self._processes, []
        try:
            self.printed += [process.communicate(timeout=60)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()

    close = stop


def test_one_mpi_process_gets_its_memory_back_each_time(tmp_path):
    if subprocess.run([sys.executable, "-c", "from mpi4py import MPI"], env=ENVIRONMENT, timeout=60).returncode:
        pytest.skip("needs mpi4py and an MPI library")
    write_adapter(SMOL, tmp_path, r=4, target_modules=["o_proj"], use_dora=True)
    command = [sys.executable, ROOT / "tests/cluster/drivers/mpi_reopen.py", SMOL, tmp_path, "cuda"]
    printed = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=400)
    print(printed)
    first, second = json.loads(printed.splitlines()[-1])
    assert first["tokens"] == second["tokens"]
    assert max(first["closed"], second["closed"]) < LEFT_OVER < first["open"]


@pytest.mark.nccl
def test_two_ranks_drop_their_graphs_and_then_nccl(monkeypatch):
    launcher = ProcessLauncher([f"cuda:{rank % torch.cuda.device_count()}" for rank in range(2)])
    monkeypatch.setattr("tp_runtime.core.client.make_launcher", lambda *_: launcher)
    with LLM(SMOL, 2, share_gpus=True, max_model_len=128, gpu_memory_utilization=0.3, max_lora_rank=16) as llm:
        llm.generate([1, 2, 3], SamplingParams(max_tokens=2))
    print(launcher.printed)
    assert len(launcher.printed) == 2
    for printed in launcher.printed:
        before, after = map(int, printed.splitlines()[-1].split())
        assert after < LEFT_OVER < before
