"""FP8 checkpoints: plain, ModelOpt and compressed-tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tp_plugins.errors import ModelError
from tp_plugins.quantize import GROUP
from tp_runtime.checkpoints.formats.base import FLOATS, Format, Shape, Stored, squeezed
from tp_runtime.logger import log
from tp_workers.weights.matrices.fp8 import Activations, Fp8Matrix
from tp_workers.weights.matrices.reading import Named

Block = tuple[int, int]
_TENSOR, _CHANNEL = (0, 0), (1, 0)
_SCALE_TYPES = (*FLOATS, "uint8", "float8_e8m0fnu")


@dataclass(frozen=True)
class Scheme:
    blocks: Sequence[Block]  # what one weight scale may cover; the scale's shape decides
    activations: Activations


class _Fp8(Format):
    """A weight's type says whether it is quantised, so lists of layers to leave alone need no reading."""

    quantization = "fp8"

    def scheme(self, module: str) -> Scheme | str:
        """The module's scheme, or the description of one that is not supported."""
        raise NotImplementedError

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> Fp8Matrix | None:
        name, scale = f"{module}.weight", stored.first(module, "weight_scale", "weight_scale_inv")
        if name in stored.tensors and stored.tensors[name].dtype in FLOATS and not scale:
            return None
        scheme = self.scheme(module)
        if isinstance(scheme, str):
            raise ModelError(f"{name} in {stored.folder} uses {scheme}, which is not supported")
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


def _blocks(size: Sequence[int] | None, activations: Activations) -> Scheme | str:
    if size is None or len(size) != 2 or size[0] < 1 or size[1] != GROUP:
        return f"FP8 blocks of {size}, not of {GROUP} inputs"
    return Scheme([(size[0], GROUP)], activations)


class _PlainSettings(msgspec.Struct):
    activation_scheme: str = "dynamic"
    weight_block_size: list[int] | None = None


class PlainFp8(_Fp8):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._settings = msgspec.convert(config, _PlainSettings)

    def scheme(self, module: str) -> Scheme | str:
        kind, block = self._settings.activation_scheme.lower(), self._settings.weight_block_size
        if kind not in ("static", "dynamic"):
            return f"the activation_scheme {kind!r}"
        if block:
            return _blocks(block, "static" if kind == "static" else "group")
        return Scheme([_TENSOR, _CHANNEL], "static" if kind == "static" else "token")


class ModelOpt(_Fp8):
    _ALGORITHMS = {
        "FP8": Scheme([_TENSOR], "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme([_CHANNEL], "token"),
        "FP8_PB_WO": Scheme([(GROUP, GROUP)], "none"),
    }

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        settings = msgspec.convert(config.get("quantization", config), dict[str, Any])
        self._algorithm = str(settings.get("quant_algo")).upper()

    def scheme(self, module: str) -> Scheme | str:
        return self._ALGORITHMS.get(self._algorithm, f"ModelOpt's {self._algorithm}")


class _QuantizationArgs(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    dynamic: bool | str = False
    group_size: int | None = None
    block_structure: list[int] | str | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _QuantizationArgs | None = None
    input_activations: _QuantizationArgs | None = None
    output_activations: _QuantizationArgs | None = None


class _Applied(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_Applied] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class _CompressedSettings(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    transform_config: _Transforms | None = None
    sparsity_config: dict[str, Any] | None = None
    kv_cache_scheme: _QuantizationArgs | None = None


class CompressedTensors(_Fp8):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        settings = msgspec.convert(config, _CompressedSettings)
        if (sparse := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ModelError(f"{folder} stores its weights as {sparse}, which is not supported")
        if settings.kv_cache_scheme:
            log.warning("The kv_cache_scheme of %s and its scales are not applied: kv_cache_dtype decides", folder)
        transforms = (settings.transform_config or _Transforms()).config_groups.values()
        places = {applied.location for transform in transforms for applied in transform.apply}
        if online := sorted(places - {"weight_input", "weight_output"}):
            raise ModelError(f"{folder} needs transforms at run time (at {', '.join(online)}), which are not supported")
        recipe = folder / "recipe.yaml"
        self.changed_basis = bool(places) or (
            recipe.is_file() and bool(re.search(rb"(SmoothQuant|AWQ|SpinQuant)Modifier", recipe.read_bytes()))
        )
        targets = [(target, group) for group in settings.config_groups.values() for target in group.targets]
        targets.sort(key=lambda pair: (pair[0] == "Linear", pair[0].startswith("re:")))  # the most exact wins
        self._targets = [(re.compile(_pattern(target)), group) for target, group in targets]

    def scheme(self, module: str) -> Scheme | str:
        group = next((group for pattern, group in self._targets if pattern.match(module)), None)
        if group is None or group.weights is None:
            return "a scheme that config_groups does not list"
        if group.output_activations:
            return "output_activations"
        weights, inputs = group.weights, group.input_activations
        for what, args in (("weights", weights), ("activations", inputs)):
            if args and (args.num_bits, args.type, args.symmetric) != (8, "float", True):
                return f"{'' if args.symmetric else 'asymmetric '}{args.type}{args.num_bits} {what}"
        activations: Activations = "none"
        match inputs:
            case _QuantizationArgs(dynamic=False, strategy="tensor" | None):
                activations = "static"
            case _QuantizationArgs(dynamic=True, strategy="token" | "tensor" | None):
                activations = "token"
            case _QuantizationArgs(dynamic=True, strategy="group", group_size=128):
                activations = "group"
            case _QuantizationArgs():
                return f"the activation strategy {inputs.strategy!r} with dynamic={inputs.dynamic}"
        match weights.strategy, weights.block_structure:
            case "tensor" | None, _:
                return Scheme([_TENSOR], activations)
            case "channel", _:
                return Scheme([_CHANNEL], activations)
            case "group", _:
                return _blocks([1, weights.group_size or 0], activations)
            case "block", str(text):
                return _blocks([int(side) for side in re.findall(r"\d+", text)], activations)
            case "block", list(size):
                return _blocks(size, activations)
        return f"the weight strategy {weights.strategy!r}"


def _pattern(target: str) -> str:
    return "" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$"
