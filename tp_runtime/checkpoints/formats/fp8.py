"""FP8 checkpoints: what they share, and the plain and ModelOpt formats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tp_plugins.quantize import GROUP
from tp_runtime.checkpoints.formats.base import FLOATS, Format, Matrix, Shape, Stored, squeezed, unsupported
from tp_workers.weights.matrices.fp8 import Activations, Fp8Matrix
from tp_workers.weights.matrices.reading import Named

Block = tuple[int, int]
PER_TENSOR, PER_CHANNEL = (0, 0), (1, 0)
_SCALE_TYPES = (*FLOATS, "uint8", "float8_e8m0fnu")


@dataclass(frozen=True)
class Scheme:
    blocks: Sequence[Block]  # what one weight scale may cover; the scale's shape decides
    activations: Activations


class Fp8Format(Format):
    """A weight's type says whether it is quantised, so lists of layers to leave alone need no reading."""

    quantization = "fp8"

    def scheme(self, module: str) -> Scheme | str:
        """The module's scheme, or the description of one that is not supported."""
        raise NotImplementedError

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> Matrix | None:
        name, scale = f"{module}.weight", stored.first(module, "weight_scale", "weight_scale_inv")
        if name in stored.tensors and stored.tensors[name].dtype in FLOATS and not scale:
            return None
        scheme = self.scheme(module)
        if isinstance(scheme, str):
            raise unsupported(name, stored.folder, scheme)
        stored.refuse(module, ("pre_quant_scale", "weight_g_idx"))
        weight = stored.get(name, [shape], ("float8_e4m3fn", *FLOATS))
        grids = {
            squeezed([-(-size // (side or size)) for size, side in zip(shape, block, strict=True)]): block
            for block in scheme.blocks
        }
        scales = stored.get(scale or f"{module}.weight_scale", list(grids), _SCALE_TYPES)
        if scales.source.dtype == "uint8":  # a biased exponent
            scales = Named(scales.name, replace(scales.source, dtype="float8_e8m0fnu"))
        input_scale = None
        if scheme.activations == "static":
            input_scale = stored.get(stored.first(module, "activation_scale") or f"{module}.input_scale", [()])
        return Fp8Matrix(weight, scales, grids[squeezed(scales.source.shape)], scheme.activations, input_scale)


def in_blocks(size: Sequence[int] | None, activations: Activations) -> Scheme | str:
    if size is None or len(size) != 2 or size[0] < 1 or size[1] != GROUP:
        return f"FP8 blocks of {size}, not of {GROUP} inputs"
    return Scheme([(size[0], GROUP)], activations)


class _PlainSettings(msgspec.Struct):
    activation_scheme: str = "dynamic"
    weight_block_size: list[int] | None = None


class PlainFp8(Fp8Format):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._settings = msgspec.convert(config, _PlainSettings)

    def scheme(self, module: str) -> Scheme | str:
        kind, block = self._settings.activation_scheme.lower(), self._settings.weight_block_size
        if kind not in ("static", "dynamic"):
            return f"the activation_scheme {kind!r}"
        if block:
            return in_blocks(block, "static" if kind == "static" else "group")
        return Scheme([PER_TENSOR, PER_CHANNEL], "static" if kind == "static" else "token")


class ModelOpt(Fp8Format):
    _ALGORITHMS = {
        "FP8": Scheme([PER_TENSOR], "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme([PER_CHANNEL], "token"),
        "FP8_PB_WO": Scheme([(GROUP, GROUP)], "none"),
    }

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        settings = msgspec.convert(config.get("quantization", config), dict[str, Any])
        self._algorithm = str(settings.get("quant_algo")).upper()

    def scheme(self, module: str) -> Scheme | str:
        return self._ALGORITHMS.get(self._algorithm, f"ModelOpt's {self._algorithm}")
