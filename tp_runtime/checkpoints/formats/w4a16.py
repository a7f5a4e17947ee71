"""AWQ and GPTQ checkpoints. A module's tensors say whether it is quantised, so lists of exceptions need no reading."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.formats.base import Format, Shape, Stored, unsupported
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.matrices.w4a16 import AwqMatrix, GptqMatrix, RoundedToNearest, ZeroConvention

WORDS, INDICES = ("int32",), ("int32", "int64")
MIN_GROUP_SIZE = 16  # a group is padded to at least 32 inputs
_PER_CHANNEL = -1
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size", "version": "format", "checkpoint_format": "format"}


def words(codes: int) -> int:
    return -(-codes // 8)


def refuse_quantized_head(stored: Stored) -> None:
    """A model that ties its head would otherwise take the embedding in its place."""
    if name := stored.first("lm_head", "qweight", "weight_packed"):
        raise ModelError(f"{stored.folder} has {name}, but only the decoder's linear layers may be quantised")


class _Override(msgspec.Struct):
    bits: float | None = None


class _Meta(msgspec.Struct):
    quantizer: list[str] | str = ""


class _Settings(msgspec.Struct):
    """Those of AutoAWQ, AutoGPTQ, GPTQModel and transformers."""

    bits: float = 4
    group_size: int = 128
    format: str | None = None
    backend: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    rotation: str | None = None
    dynamic: dict[str, _Override | bool] | None = None  # by a pattern of modules
    meta: _Meta | None = None


class _Int4(Format):
    quantization = "w4a16"
    method: str
    packings: tuple[str, ...]  # the first is the default

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        given = {name: value for name, value in config.items() if value is not None}
        given |= {_SYNONYMS[name]: given[name] for name in _SYNONYMS if name in given}
        self._settings = settings = msgspec.convert(given, _Settings)
        implied = "marlin" if settings.is_marlin_format else "llm-awq" if settings.backend == "llm-awq" else None
        self._packing = (implied or settings.format or self.packings[0]).lower()
        overrides = [one.bits for one in (settings.dynamic or {}).values() if isinstance(one, _Override) and one.bits]
        bits = next((bits for bits in (settings.bits, *overrides) if bits != 4), 4)
        size = settings.group_size
        for wrong, problem in (
            (bits != 4, f"{bits:g}-bit weights, and only 4-bit ones are supported"),
            (self._packing not in self.packings, f"the packing {self._packing!r}, not {' or '.join(self.packings)}"),
            (settings.pack_dtype != "int32", f"the pack_dtype {settings.pack_dtype!r}, not int32"),
            (
                size < MIN_GROUP_SIZE and size != _PER_CHANNEL,
                f"the group_size {size}, not -1 or {MIN_GROUP_SIZE} and up",
            ),
            (settings.lm_head, "a quantised lm_head, but only the decoder's linear layers may be quantised"),
            (settings.rotation, "a rotation, whose transforms at run time are not supported"),
        ):
            if wrong:
                raise ModelError(f"{folder} is quantised with {self.method} and has {problem}")

    def dummy_matrix(self, module: str, weight: Named, shape: Shape) -> RoundedToNearest:
        return RoundedToNearest(shape, self._group_size(shape), weight, self._settings.desc_act)

    def _group_size(self, shape: Shape) -> int:
        return shape[1] if self._settings.group_size == _PER_CHANNEL else min(self._settings.group_size, shape[1])

    def _is_quantized(self, stored: Stored, module: str) -> bool:
        refuse_quantized_head(stored)
        return stored.first(module, "qweight", "weight") != f"{module}.weight"

    def _tables(self, stored: Stored, module: str, rows: int, groups: int) -> tuple[Named, Named]:
        scales = stored.get(f"{module}.scales", [(groups, rows)])
        return scales, stored.get(f"{module}.qzeros", [(groups, words(rows))], WORDS)


class Awq(_Int4):
    method, packings = "AWQ", ("gemm",)
    changed_basis = True  # it scales each layer's inputs, and folds the inverse into the layer before

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> AwqMatrix | None:
        if not self._is_quantized(stored, module):
            return None
        (rows, columns), size = shape, self._group_size(shape)
        weight = stored.get(f"{module}.qweight", [(columns, words(rows))], WORDS)
        return AwqMatrix(shape, size, weight, *self._tables(stored, module, rows, -(-columns // size)))


class Gptq(_Int4):
    method, packings = "GPTQ", ("gptq", "gptq_v2")

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> GptqMatrix | None:
        if not self._is_quantized(stored, module):
            return None
        (rows, columns), size = shape, self._group_size(shape)
        weight = stored.get(f"{module}.qweight", [(words(columns), rows)], WORDS)
        groups, g_idx = -(-columns // size), None
        if stored.first(module, "g_idx") or (self._settings.desc_act and not self._settings.static_groups):
            g_idx = stored.get(f"{module}.g_idx", [(columns,)], INDICES)
        if g_idx and self._settings.dynamic and (scales := stored.tensors.get(f"{module}.scales")) and scales.shape:
            groups = scales.shape[0]  # the module may have its own group size
            if groups > -(-columns // MIN_GROUP_SIZE):
                raise unsupported(f"{module}.scales", stored.folder, f"groups of fewer than {MIN_GROUP_SIZE} inputs")
        return GptqMatrix(shape, size, weight, *self._tables(stored, module, rows, groups), g_idx, self._convention)

    @property
    def _convention(self) -> ZeroConvention:
        """The first format stores each zero point less one. Its writers differ in what a zero point of 0 becomes."""
        if self._packing == "gptq_v2":
            return "exact"
        return "borrowed" if "gptqmodel" in str((self._settings.meta or _Meta()).quantizer).lower() else "wrapped"
