"""An all-reduce whose order of summation does not depend on the tensor's size."""

from __future__ import annotations

from torch import Tensor

from tp_plugins.all_reduce import ordered_sum
from tp_workers.distributed import Communicator


class OrderedSum(Communicator):
    """A ring starts each part of a tensor at another rank. This gathers the terms, and adds them in the ranks' order.

    Two terms have only one sum, so two ranks keep their library's all-reduce. Closing `inner` is left to its owner.
    """

    def __init__(self, inner: Communicator) -> None:
        self.size, self._inner = inner.size, inner

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size <= 2:
            return self._inner.all_reduce(tensor)
        return tensor.copy_(ordered_sum(self._inner.all_gather(tensor)))

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._inner.all_gather(tensor)
