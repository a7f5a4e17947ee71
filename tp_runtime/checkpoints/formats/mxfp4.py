"""gpt-oss's published format: the experts in 4-bit floats, with a power of two for each 32 inputs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tp_plugins.errors import ModelError
from tp_plugins.moe import MXFP4_GROUP
from tp_runtime.checkpoints.formats.base import Format, Shape, Stored
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.sources import RandomTensor, Source

_DUMMY_SCALE = 127 - 7  # with uniform codes, a deviation of about 0.02


class Mxfp4(Format):
    """No linear layer is quantised."""

    quantization = "mxfp4"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        pass

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> None:
        return None

    def dummy_matrix(self, module: str, weight: Named, shape: Shape) -> None:
        return None


def blocks_and_scales(stored: Stored | None, module: str, shape: Shape) -> tuple[Source, Source]:
    """One expert's codes [N, K / 32, 16] and scales [N, K / 32]. With nothing `stored`, they are random."""
    if shape[1] % MXFP4_GROUP:
        raise ModelError(f"{module} has {shape[1]} inputs, but MXFP4 needs a multiple of {MXFP4_GROUP}")
    scales = shape[0], shape[1] // MXFP4_GROUP
    blocks = *scales, MXFP4_GROUP // 2
    if stored is None:
        codes = RandomTensor(blocks, "uint8", module, 127.5, 127.5)
        return codes, RandomTensor(scales, "uint8", module, _DUMMY_SCALE, 0)
    return (
        stored.get(f"{module}.blocks", [blocks], ["uint8"]).source,
        stored.get(f"{module}.scales", [scales], ["uint8"]).source,
    )
