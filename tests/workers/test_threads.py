"""A rank's threads: how many compute, and which GPU each is on."""

import ast
import os
from unittest import mock

import pytest
import ray
import torch

from tests.support.sandbox import ROOT
from tp_workers.processes import machine, num_threads
from tp_workers.protocol.channel import Endpoint
from tp_workers.worker import Worker, WorkerContext

# A new thread is on GPU 0, and its first CUDA call opens a context there. These need no initializer.
EXEMPT = {
    "actor.py": 1,  # `Worker.serve` sets the device
    "channel.py": 1,  # the heartbeat
    "placement.py": 1,  # not in a rank
    "reading.py": 1,  # reads files into host memory
    "compilation.py": 1,  # reads Triton's cache, for a target that the rank's own thread has chosen
}


def test_every_thread_sets_its_device_or_never_calls_cuda():
    found = {}
    for path in (*ROOT.glob("workers/**/*.py"), *ROOT.glob("plugins/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Thread", "ThreadPoolExecutor")):
                sets_device = any(name in ast.unparse(node) for name in ("._set_device", "._enter_thread"))
                found[path.name] = found.get(path.name, 0) + (not sets_device)
    assert {name: count for name, count in found.items() if count} == EXEMPT


def test_the_reporter_is_on_its_ranks_gpu(tmp_path):
    with mock.patch("tp_workers.worker.ToolkitRunner"), mock.patch("torch.cuda.set_device") as set_device:
        worker = Worker(WorkerContext(0, "", torch.device("cuda", 3)), Endpoint(machine(), f"ipc://{tmp_path}/s", None))
        assert worker._reporter.submit(lambda: set_device.call_args).result() == mock.call(torch.device("cuda", 3))
    worker._reporter.shutdown()
    worker._channel.close()


@pytest.mark.parametrize(("given", "expected"), [("3", 3), (" 40,2", 40), (None, 4), ("", 4), ("0", 4), ("x", 4)])
def test_omp_num_threads_overrides_a_ranks_share_of_the_cores(monkeypatch, given, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    assert num_threads(given, node_cores=16, ranks=4) == expected


def test_a_ray_rank_takes_the_users_omp_num_threads(ray_session, monkeypatch):
    from tp_runtime.executor.launchers import ray_actors
    from tp_runtime.toolkit import Session
    from tp_workers.actor import RankActor

    class Telling(RankActor):
        def _serve(self, context, endpoint, threads):
            super()._serve(type(context)(context.rank, f"{threads} threads", context.device), endpoint, threads)

    monkeypatch.setattr(ray_actors, "_Actor", ray.remote(Telling))
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    with Session(engine="cpu") as session:
        assert session._ranks.func.__self__._handshakes[0].node == "5 threads"
