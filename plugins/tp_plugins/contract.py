"""What a backend may ask of a plugin."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch


@dataclass(frozen=True)
class TensorSpec:
    """The shape and type of a contiguous tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> TensorSpec:
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def inside(self, workspace: Tensor, start: int = 0) -> Tensor:
        """Such a tensor over the bytes from `start` on."""
        return workspace[start : start + self.nbytes].view(self.dtype).view(self.shape)


Specs = Mapping[str, TensorSpec]
Tensors = Mapping[str, Tensor]


class Plugin(msgspec.Struct, frozen=True, tag=True):
    """An operator. Its fields are its whole configuration, so it serialises as plain data.

    Inputs are named by role, and contiguous unless they are KV caches. Activations have one row a token; rows past
    the batch's last token are padding that may hold anything and must not affect other rows.
    """

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        raise NotImplementedError

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        """Bytes of scratch memory that `launch` needs."""
        return 0

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        """The result in plain PyTorch. The CPU backend runs this, and the kernels are tested against it."""
        raise NotImplementedError

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        """Enqueue the kernels on the current stream.

        A CUDA graph replays them for other batches, so only the batch's device tensors may decide the result.
        """
        raise NotImplementedError

    def start(
        self,
        batch: ForwardBatch,
        inputs: Tensors,
        allocate: Callable[[TensorSpec, torch.device], Tensor] = TensorSpec.empty,
    ) -> tuple[Tensor, ...]:
        """Allocate and launch. Gives the outputs, then the workspace, which a backend holds while kernels overlap."""
        device = batch.tokens.device
        specs = {role: TensorSpec.of(tensor) for role, tensor in inputs.items()}
        outputs = [allocate(spec, device) for spec in self.outputs(specs)]
        workspace = torch.empty(self.workspace(batch, specs), dtype=torch.uint8, device=device)
        self.launch(batch, inputs, outputs, workspace)
        return *outputs, workspace

    def run(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        """The outputs of `start`."""
        return self.start(batch, inputs)[:-1]


class BaseGemm(Plugin, frozen=True, kw_only=True):
    """A plugin that multiplies by a stored weight of shape [N, K].

    With `partials`, it may return split-K's [tokens, splits, N] for the epilogue to sum. That shape is also a promise:
    the last kernel launched releases its dependents only after its own wait, so the LoRA shrink can run beside it.
    """

    partials: bool = False

    def dense_rows(self, inputs: Tensors, start: int, stop: int) -> Tensor:
        """Rows of the weight that the GEMM really uses, as floats. DoRA takes its norms from these."""
        raise NotImplementedError
