"""Collectives between CPU ranks."""

from __future__ import annotations

from datetime import timedelta

import torch
from torch import Tensor, distributed

from tp_workers.distributed import Communicator, Group, Store

_NEVER = timedelta(days=1)  # the engine core's watchdog decides when a rank has hung


class _TorchStore(distributed.Store):
    """Gloo's rendezvous. PyTorch's own TCP store would listen on every interface and ask DNS about its clients."""

    def __init__(self, store: Store, prefix: str) -> None:
        super().__init__()
        self._store, self._prefix = store, prefix

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._store.post(self._prefix + key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._store.wait_for(self._prefix + key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:  # type: ignore[override]
        for key in keys:
            self.get(key)


class Gloo(Communicator):
    def __init__(self, group: Group, rank: int, store: Store) -> None:
        self.size = len(group)
        self._store = _TorchStore(store, f"gloo {group} ")
        self._group = distributed.ProcessGroupGloo(self._store, group.index(rank), self.size, _NEVER)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self._group.allreduce(tensor, distributed.ReduceOp.SUM).wait()  # type: ignore[attr-defined]
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        result = torch.empty(self.size, *tensor.shape, dtype=tensor.dtype)
        self._group.allgather([list(result)], [tensor]).wait()  # type: ignore[attr-defined]
        return result
