"""Where the tensors of a `torch.save` file lie. No code in the file is run."""

from __future__ import annotations

import functools
import zipfile
from pathlib import Path

import torch

from tp_plugins.errors import ModelError
from tp_plugins.tensors import name_of
from tp_workers.weights.sources import FileTensor, InlineTensor


def read_pickle(path: Path) -> dict[str, FileTensor | InlineTensor]:
    """A tensor that is not one run of bytes in the file is read at once, as are plain numbers."""
    if not path.is_file():
        raise ModelError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise ModelError(f"{path} is cut short, or was not written by torch.save of PyTorch 1.6 or later")
    try:
        with zipfile.ZipFile(path) as archive:
            compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist())
        state = None if compressed else torch.load(path, map_location="meta", weights_only=True)
    except Exception as cause:  # unpickling raises errors of every kind
        raise ModelError(f"{path} is damaged or holds more than tensors: {str(cause)[:200]}") from cause
    if not isinstance(state, dict):
        raise ModelError(f"{path} must hold a dict of tensors, uncompressed, as torch.save writes it")
    mapped = functools.cache(lambda: torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    tensors: dict[str, FileTensor | InlineTensor] = {}
    for name, value in state.items():
        if isinstance(value, int | float):
            tensors[name] = InlineTensor.of(torch.tensor(float(value)))
        elif torch.is_tensor(value) and value.is_contiguous():
            storage = value.untyped_storage()._checkpoint_offset
            assert storage is not None
            start = storage + int(value.storage_offset()) * value.element_size()
            tensors[name] = FileTensor(tuple(value.shape), name_of(value.dtype), str(path), start)
        elif torch.is_tensor(value):
            tensors[name] = InlineTensor.of(mapped()[name])
    return tensors
