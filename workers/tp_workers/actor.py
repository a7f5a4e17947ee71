"""A rank as a Ray actor. Ray starts it and watches it; commands come over its own link."""

from __future__ import annotations

import os
from collections.abc import Mapping

import ray
import torch

from tp_workers.link import Endpoint
from tp_workers.rank import Rank, Seat


class RankActor:
    def serve(self, rank: int, endpoint: Endpoint, environment: Mapping[str, str], threads: int) -> None:
        os.environ.update(environment)
        torch.set_num_threads(threads)
        Rank(Seat(rank, ray.util.get_node_ip_address(), _device()), endpoint).serve()


def _device() -> torch.device:
    """All of the node's GPUs stay visible, so that NCCL can reach its peers. Ray says which one is ours."""
    given = ray.get_runtime_context().get_accelerator_ids().get("GPU")
    if not given:
        return torch.device("cpu")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return torch.device("cuda", visible.split(",").index(given[0]) if visible else int(given[0]))
