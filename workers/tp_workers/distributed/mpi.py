"""Collectives between CPU ranks that mpirun started, and the exchange of the NCCL id between GPU ranks."""

from __future__ import annotations

import torch
from mpi4py import MPI
from torch import Tensor

from tp_plugins.tensors import bytes_of
from tp_workers.distributed import Communicator, Group, Store, connect_gpus


class Mpi(Communicator):
    def __init__(self, members: MPI.Comm) -> None:
        self.size, self._members = members.size, members

    def all_reduce(self, tensor: Tensor) -> Tensor:
        wide = tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor  # MPI has neither
        self._members.Allreduce(MPI.IN_PLACE, wide.numpy(), MPI.SUM)
        return tensor.copy_(wide)

    def all_gather(self, tensor: Tensor) -> Tensor:
        result = tensor.new_empty(self.size, *tensor.shape)
        self._members.Allgather([bytes_of(tensor), MPI.BYTE], [bytes_of(result), MPI.BYTE])
        return result

    def close(self) -> None:
        self._members.Free()


class Broadcast:
    """A `Store` in which the first member posts and every member waits."""

    def __init__(self, members: MPI.Comm) -> None:
        self._members, self._value = members, b""

    def post(self, key: str, value: bytes) -> None:
        self._value = value

    def wait_for(self, key: str) -> bytes:
        length = bytearray(len(self._value).to_bytes(8))
        self._members.Bcast(length)
        value = bytearray(self._value.ljust(int.from_bytes(length)))
        self._members.Bcast(value)
        return bytes(value)


def connect(world: MPI.Intracomm, group: Group, rank: int, device: torch.device, store: Store) -> Communicator:
    """Called by every member. MPI takes the place of the engine core's store."""
    if len(group) == 1:
        return Communicator()
    members = world.Create_group(world.group.Incl(group))
    if device.type == "cpu":
        return Mpi(members)
    communicator = connect_gpus(group, rank, Broadcast(members))
    members.Free()
    return communicator
