"""A rank as a Ray actor. Its loop has a thread and a link of its own, and the main thread answers Ray's calls."""

from __future__ import annotations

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

from tp_workers.processes import Process, kill_local, machine
from tp_workers.protocol.channel import Endpoint
from tp_workers.weights.driver_files import DriverFiles, FileRequest, Reply
from tp_workers.weights.sources import Files
from tp_workers.worker import Worker, WorkerContext


@dataclass(frozen=True)
class Assignment:
    rank: int
    endpoint: Endpoint = field(repr=False)
    environment: Mapping[str, str]
    neighbours: int  # the most ranks that may share the node's cores
    predecessors: tuple[Process, ...]  # ranks that this group replaces, which may still hold a GPU


class RankActor:
    def __init__(self) -> None:
        self._questions: queue.SimpleQueue[FileRequest | str] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._asking = threading.Lock()

    def start(self, assignment: Assignment) -> Process:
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
        files = Files() if assignment.endpoint.machine == machine() else DriverFiles(self._ask)
        arguments = (
            WorkerContext(assignment.rank, name, _device(), files),
            assignment.endpoint,
            cores // assignment.neighbours,
        )
        threading.Thread(target=self._serve, args=arguments, name="rank", daemon=True).start()
        return Process.local()

    def attend(self, answer: numpy.ndarray | None) -> FileRequest | str:
        """Take the answer to the last question, and wait for the next one or for the reason why the rank ended."""
        if answer is not None:
            self._answers.put(answer.data)
        return self._questions.get()

    def _ask(self, question: FileRequest) -> Reply:
        with self._asking:
            self._questions.put(question)
            return self._answers.get()

    def _serve(self, context: WorkerContext, endpoint: Endpoint, threads: int) -> None:
        try:
            torch.set_num_threads(max(threads, 1))
            self._worker = Worker(
                context, endpoint
            )  # kept, so that after a failure its peers wait and do not fail as well
            self._worker.serve()
            self._questions.put("it stopped")
        except BaseException as error:
            self._questions.put(repr(error))


def network_settings(address: str) -> dict[str, str]:
    """Keep Gloo and NCCL on the interface by which Ray reaches this node. Gloo's own guess is often the loopback."""
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, found in interfaces if any(one.address == address for one in found)), None)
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
