"""The model's own weights in an adapter's file, as a sharded trainer's consolidated state dict has them."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from tp_plugins.errors import ModelError
from tp_runtime.adapters.settings import ModuleMatcher, Settings
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.formats.base import FLOATS
from tp_runtime.checkpoints.tensors import equal_values
from tp_workers.weights.sources import InlineTensor, Source

# The embedding and the head are left out: an adapter's vocabulary is read from their shapes.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>model\.(?:layers\.\d+\.\w+(?:\.\w+_(?:proj|norm))?|norm))"
    r"(?:\.base_layer)?\.(?P<parameter>weight|bias)"
)


def frozen_keys(
    tensors: Mapping[str, Source | Tensor], settings: Settings, checkpoint: Checkpoint, dtype: torch.dtype
) -> set[str]:
    """The keys of decoder tensors that equal the checkpoint's in `dtype`. An ordinary adapter costs no reading."""
    matches = [match for key in tensors if (match := _KEY.fullmatch(key))]
    if not any(match["module"].endswith("_proj") and match["parameter"] == "weight" for match in matches):
        return set()
    matcher = ModuleMatcher(settings)
    return {
        match.string
        for match in matches
        if not matcher.saved_whole(match["module"])
        and equals_model(tensors[match.string], f"{match['module']}.{match['parameter']}", checkpoint, dtype)
    }


def equals_model(saved: Source | Tensor, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> bool:
    """Whether an adapter's tensor equals the model's parameter `name`, in the dtype that the ranks hold."""
    source = InlineTensor.of(saved) if isinstance(saved, Tensor) else saved
    try:
        return source.dtype in FLOATS and equal_values(source, checkpoint.source(name, source.shape), dtype)
    except ModelError:  # the model's has another shape, is quantised, or has gone since it loaded
        return False
