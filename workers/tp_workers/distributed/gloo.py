"""Collectives between CPU ranks."""

from __future__ import annotations

from datetime import timedelta

import torch
from torch import Tensor, distributed

from tp_workers.distributed import Board, Communicator, Group

_NEVER = timedelta(days=1)  # the coordinator's watchdog decides when a rank has hung


class _BoardStore(distributed.Store):
    """Gloo's rendezvous. PyTorch's own TCP store would listen on every interface and ask DNS about its clients."""

    def __init__(self, board: Board, prefix: str) -> None:
        super().__init__()
        self._board, self._prefix = board, prefix

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._board.post(self._prefix + key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._board.wait_for(self._prefix + key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:  # type: ignore[override]
        for key in keys:
            self.get(key)


class Gloo(Communicator):
    def __init__(self, group: Group, rank: int, board: Board) -> None:
        self.size = len(group)
        self._store = _BoardStore(board, f"gloo {group} ")
        self._group = distributed.ProcessGroupGloo(self._store, group.index(rank), self.size, _NEVER)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self._group.allreduce(tensor, distributed.ReduceOp.SUM).wait()  # type: ignore[attr-defined]
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        result = torch.empty(self.size, *tensor.shape, dtype=tensor.dtype)
        self._group.allgather([list(result)], [tensor]).wait()  # type: ignore[attr-defined]
        return result
