"""W4A8 checkpoints: OmniServe's, DeepCompressor's and those of `tp-runtime quantize`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tp_plugins.errors import ConfigError, ModelError
from tp_plugins.qserve_gemm.packing import TILE
from tp_plugins.quantize import GROUP, padded_depth
from tp_runtime.checkpoints.formats.base import FLOATS, Format, Shape, Stored
from tp_workers.weights.matrices.w4a8_files import OnGrid, Packed, likely_run

METHOD = "tp-runtime-w4a8"
VERSION = 1
_BYTES = ("int8", "uint8")
_NUMBERS = (*FLOATS, *_BYTES, "int16", "int32", "int64")
_RUNS = {"omniserve": 32, "deepcompressor": 16}


def _packed(stored: Stored, module: str, shape: Shape, row_bytes: int) -> Packed:
    weight = stored.get(f"{module}.qweight", [(shape[0], row_bytes)], _BYTES)
    scales = stored.get(f"{module}.s1_scales", [shape[:1]])
    if not stored.first(module, "s2_scales", "s2_zeros"):
        return Packed(shape, False, weight, scales, stored.get(f"{module}.s1_szeros", [shape[:1]]))
    table = [(-(-shape[1] // GROUP), shape[0])]
    floors, steps = (stored.get(f"{module}.s2_{part}", table, _BYTES) for part in ("zeros", "scales"))
    return Packed(shape, True, weight, scales, floors, steps)


class OwnW4A8(Format):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        if config.get("version") != VERSION:
            raise ModelError(f"{folder} is version {config.get('version')} of {METHOD}; this release reads {VERSION}")
        self.quantization = "w4a8-g128" if config.get("group_size") == GROUP else "w4a8"

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> Packed:
        return replace(_packed(stored, module, shape, padded_depth(0, shape[1]) // 2), tiled=False, run=0)


class OmniServe(Format):
    changed_basis = True

    def __init__(self, stored: Stored) -> None:
        self.quantization = "w4a8-g128" if any(name.endswith(".s2_scales") for name in stored.tensors) else "w4a8"
        self._run: int | None = None

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> Packed | None:
        if stored.first(module, "qweight", "weight") == f"{module}.weight":
            return None
        matrix = _packed(stored, module, shape, shape[1] // 2)
        if shape[0] % TILE or shape[1] % TILE:
            raise ModelError(f"{module}.qweight has the size {shape}, but QServe packs tiles of {TILE} x {TILE}")
        if not matrix.grouped:
            return matrix
        if layout:
            return replace(matrix, run=_RUNS[layout])
        self._run = self._run or likely_run(matrix, tuple(_RUNS.values()))
        if self._run is None:
            raise ConfigError(
                f"the order of {module}.s2_scales in {stored.folder} cannot be inferred; set w4a8_layout to omniserve, "
                "or to deepcompressor if DeepCompressor packed it in or after February 2025"
            )
        return replace(matrix, run=self._run)


class DeepCompressor(Format):
    changed_basis = True

    def __init__(self, stored: Stored) -> None:
        self.quantization = "w4a8-g128" if any(name.endswith(".scale.1") for name in stored.tensors) else "w4a8"

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> OnGrid:
        name, grouped = f"{module}.weight", bool(stored.first(module, "weight.scale.1"))
        stored.refuse(name, ["scale.2"])
        table = [(shape[0], -(-shape[1] // GROUP) if grouped else 1)]
        weight, scales = stored.get(name, [shape]), stored.get(f"{name}.scale.0", [shape[:1]])
        steps = stored.get(f"{name}.scale.1", table, _NUMBERS) if grouped else None
        zeros = stored.get(stored.first(name, "scaled_zero", "zero") or f"{name}.scaled_zero", table, _NUMBERS)
        return OnGrid(shape, grouped, weight, scales, zeros, steps, zeros.name.endswith(".zero"))
