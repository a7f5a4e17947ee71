"""The whole weights of the toolkit's layers, from which each rank reads its ranges."""

from __future__ import annotations

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from tp_plugins.errors import ConfigError
from tp_plugins.tensors import bytes_of, name_of
from tp_workers.weights.sources import FileTensor


class Weight:
    """A copy of a tensor, named by its content. Layers that are given equal tensors share them on the ranks."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.clone(memory_format=torch.contiguous_format)
        self.shape = tuple(tensor.shape)
        digest = hashlib.sha256(f"{self.shape} {tensor.dtype}".encode())
        digest.update(bytes_of(self.tensor))
        self.name = digest.hexdigest()[:24]


class WeightFiles:
    """Writes each weight once. Ranks read it as they read a checkpoint, also from other machines."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: set[str] = set()

    def source(self, weight: Weight) -> FileTensor:
        path = self._folder / f"{weight.name}.weight"
        if weight.name not in self._written:
            try:
                path.write_bytes(bytes_of(weight.tensor))
            except OSError as error:
                raise ConfigError(f"cannot write a weight to {path}: {error.strerror}; set TMPDIR") from error
            self._written.add(weight.name)
        return FileTensor(weight.shape, name_of(weight.tensor.dtype), str(path), 0)
