"""Collectives between GPUs. They run on the current stream, so a CUDA graph captures them."""

from __future__ import annotations

import torch
from cupy.cuda import nccl
from torch import Tensor

from tp_workers.distributed import Communicator, Group, Store

_TYPES = {
    torch.bfloat16: nccl.NCCL_BFLOAT16,
    torch.float16: nccl.NCCL_FLOAT16,
    torch.float32: nccl.NCCL_FLOAT32,
    torch.float64: nccl.NCCL_FLOAT64,
    torch.int32: nccl.NCCL_INT32,
}


class Nccl(Communicator):
    def __init__(self, group: Group, rank: int, store: Store) -> None:
        self.size = len(group)
        key = f"nccl {group}"
        if rank == group[0]:
            store.post(key, nccl.get_unique_id())
        self._nccl = nccl.NcclCommunicator(self.size, store.wait_for(key), group.index(rank))
        self.all_gather(self.all_reduce(torch.zeros(1, device="cuda")))  # NCCL connects at first use

    def all_reduce(self, tensor: Tensor) -> Tensor:
        address, stream = tensor.data_ptr(), torch.cuda.current_stream().cuda_stream
        self._nccl.allReduce(address, address, tensor.numel(), _TYPES[tensor.dtype], nccl.NCCL_SUM, stream)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        result, stream = tensor.new_empty(self.size, *tensor.shape), torch.cuda.current_stream().cuda_stream
        self._nccl.allGather(tensor.data_ptr(), result.data_ptr(), tensor.nbytes, nccl.NCCL_UINT8, stream)
        return result

    def close(self) -> None:
        self._nccl.destroy()  # it would wait for ever for a CUDA graph that still exists
