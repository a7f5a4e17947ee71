"""A rank as a Ray actor. Its loop has its own thread and ZeroMQ channel, and the main thread answers Ray's calls."""

from __future__ import annotations

import gc
import ipaddress
import os
import queue
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy
import psutil
import ray
import torch

from tp_workers.processes import Process, kill_local, machine, num_threads
from tp_workers.protocol.channel import Endpoint
from tp_workers.weights.driver_files import DriverFiles, FileRequest, Reply
from tp_workers.weights.sources import Files
from tp_workers.worker import Worker, WorkerContext


@dataclass(frozen=True)
class Assignment:
    rank: int
    endpoint: Endpoint = field(repr=False)
    environment: Mapping[str, str]
    max_ranks_per_node: int
    predecessors: tuple[Process, ...]  # ranks that this group replaces, which may still hold a GPU


class RankActor:
    def __init__(self) -> None:
        self._events: queue.SimpleQueue[FileRequest | str] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._request_lock = threading.Lock()

    def start(self, assignment: Assignment) -> Process:
        gc.freeze()  # a full collection over torch and Ray takes a quarter of a second, and start-up has several
        kill_local(assignment.predecessors)
        address = ray.util.get_node_ip_address()
        for name, value in network_settings(address).items():
            os.environ.setdefault(name, value)
        os.environ.update(assignment.environment)
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        here = nodes[ray.get_runtime_context().get_node_id()]
        shares_address = sum(node["NodeManagerAddress"] == address for node in nodes.values()) > 1
        name = f"{address}/{here['NodeID'][:8]}" if shares_address else address
        cores = min(psutil.cpu_count() or 1, int(here["Resources"].get("CPU", 1)))
        # Ray writes a default of its own into `os.environ`, so the user's is the one that the process started with.
        given = {**psutil.Process().environ(), **assignment.environment}
        threads = num_threads(given.get("OMP_NUM_THREADS"), cores, assignment.max_ranks_per_node)
        files = Files() if assignment.endpoint.machine == machine() else DriverFiles(self._request_file)
        arguments = WorkerContext(assignment.rank, name, _device(), files), assignment.endpoint, threads
        threading.Thread(target=self._serve, args=arguments, name="rank", daemon=True).start()
        return Process.local()

    def next_event(self, reply: numpy.ndarray | None) -> FileRequest | str:
        """Take the reply to the last request for a driver's file, and wait for the next or for why the rank ended."""
        if reply is not None:
            self._replies.put(reply.data)
        return self._events.get()

    def _request_file(self, request: FileRequest) -> Reply:
        with self._request_lock:
            self._events.put(request)
            return self._replies.get()

    def _serve(self, context: WorkerContext, endpoint: Endpoint, threads: int) -> None:
        try:
            torch.set_num_threads(threads)
            # It is kept, so that after a failure its peers wait and do not fail as well.
            self._worker = Worker(context, endpoint)
            self._worker.serve()
            self._events.put("it stopped")
        except BaseException as error:
            self._events.put(repr(error))


def network_settings(address: str) -> dict[str, str]:
    """Keep Gloo and NCCL on the interface by which Ray reaches this node. Gloo's own guess is often the loopback."""
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, found in interfaces if any(entry.address == address for entry in found)), None)
    try:
        if ipaddress.ip_address(address).is_loopback:
            return {"GLOO_SOCKET_IFNAME": name or "lo", "NCCL_SOCKET_IFNAME": name or "lo", "NCCL_IB_DISABLE": "1"}
    except ValueError:
        return {}  # Ray knows the node by a host name
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}


def _device() -> torch.device:
    """All of the node's GPUs stay visible, so that NCCL can reach its peers. Ray says which one is ours."""
    given = ray.get_runtime_context().get_accelerator_ids().get("GPU")
    if not given:
        return torch.device("cpu")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return torch.device("cuda", visible.split(",").index(given[0]) if visible else int(given[0]))
