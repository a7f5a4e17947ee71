"""compressed-tensors checkpoints, in FP8 or W4A16."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import msgspec

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.formats.base import Matrix, Shape, Stored, unsupported
from tp_runtime.checkpoints.formats.fp8 import PER_CHANNEL, PER_TENSOR, Fp8Format, Scheme, in_blocks
from tp_runtime.checkpoints.formats.w4a16 import INDICES, MIN_GROUP_SIZE, WORDS, refuse_quantized_head, words
from tp_runtime.checkpoints.names import Naming
from tp_runtime.logger import log
from tp_workers.weights.matrices.fp8 import Activations
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.matrices.w4a16 import PackQuantizedMatrix, RoundedToNearest

# Targets name modules as the model that was quantised did, which may have been multimodal.
_NAMINGS = Naming(), Naming("model.language_model."), Naming("language_model.model.", "language_model.")
_UNLISTED = "a scheme that config_groups does not list"


class _QuantizationArgs(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    dynamic: bool | str = False
    group_size: int | None = None
    block_structure: list[int] | str | None = None
    actorder: bool | str | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _QuantizationArgs | None = None
    input_activations: _QuantizationArgs | None = None
    output_activations: _QuantizationArgs | None = None

    @property
    def int4(self) -> bool:
        return self.weights is not None and (self.weights.num_bits, self.weights.type) == (4, "int")


class _Applied(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_Applied] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class _CompressedSettings(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str | None = None
    transform_config: _Transforms | None = None
    sparsity_config: dict[str, Any] | None = None
    kv_cache_scheme: _QuantizationArgs | None = None


class CompressedTensors(Fp8Format):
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
        self._folder, self._format = folder, settings.format
        if any(group.int4 for _, group in targets):
            self.quantization = "w4a16"

    def matrix(self, stored: Stored, module: str, shape: Shape, layout: str | None) -> Matrix | None:
        if not stored.first(module, "weight_packed"):
            return super().matrix(stored, module, shape, layout)
        refuse_quantized_head(stored)
        weights, (rows, columns) = self._int4_weights(module), shape
        size = _group_size(weights, columns)
        groups, zeros, g_idx = -(-columns // size), None, None
        weight = stored.get(f"{module}.weight_packed", [(rows, words(columns))], WORDS)
        scales = stored.get(f"{module}.weight_scale", [(rows, groups)])
        if not weights.symmetric:
            name = f"{module}.weight_zero_point"
            packed = name not in stored.tensors or stored.tensors[name].dtype != "int8"
            zeros = stored.get(name, [(words(rows) if packed else rows, groups)], (*WORDS, "int8"))
        if _scattered(weights) or stored.first(module, "weight_g_idx"):
            g_idx = stored.get(f"{module}.weight_g_idx", [(columns,)], INDICES)
        return PackQuantizedMatrix(shape, size, weight, scales, zeros, g_idx)

    def dummy_matrix(self, module: str, weight: Named, shape: Shape) -> Matrix | None:
        group = self._group(module)
        if group and group.int4:
            weights = self._int4_weights(module)
            return RoundedToNearest(shape, _group_size(weights, shape[1]), weight, _scattered(weights))
        if group and isinstance(scheme := self.scheme(module), str):
            raise unsupported(weight.name, self._folder, scheme)
        return super().dummy_matrix(module, weight, shape)

    def _group(self, module: str) -> _Group | None:
        names = [naming.spell(module) for naming in _NAMINGS]
        return next((group for pattern, group in self._targets if any(map(pattern.match, names))), None)

    def _int4_weights(self, module: str) -> _QuantizationArgs:
        """The settings of a module whose weight is packed."""
        group = self._group(module)
        if group is None or (weights := group.weights) is None:
            problem = _UNLISTED
        elif not group.int4:
            problem = f"{weights.type}{weights.num_bits} weights"
        elif group.input_activations or group.output_activations:
            problem = "int4 weights with quantised activations"
        elif weights.strategy not in ("group", "channel"):
            problem = f"int4 weights with the strategy {weights.strategy!r}"
        elif weights.strategy == "group" and (weights.group_size or 0) < MIN_GROUP_SIZE:
            problem = f"the group_size {weights.group_size}"
        else:
            return weights
        raise unsupported(f"{module}.weight_packed", self._folder, problem)

    def scheme(self, module: str) -> Scheme | str:
        group = self._group(module)
        if group is None or group.weights is None:
            return _UNLISTED
        if group.int4:
            return f"int4 weights in the format {self._format!r} with no weight_packed"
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
                return Scheme([PER_TENSOR], activations)
            case "channel", _:
                return Scheme([PER_CHANNEL], activations)
            case "group", _:
                return in_blocks([1, weights.group_size or 0], activations)
            case "block", str(text):
                return in_blocks([int(side) for side in re.findall(r"\d+", text)], activations)
            case "block", list(size):
                return in_blocks(size, activations)
        return f"the weight strategy {weights.strategy!r}"


def _group_size(weights: _QuantizationArgs, columns: int) -> int:
    return min(weights.group_size or columns, columns) if weights.strategy == "group" else columns


def _scattered(weights: _QuantizationArgs) -> bool:
    """The other kinds of act-order change only the order in which the weights were rounded."""
    return weights.actorder in (True, "group", "dynamic")


def _pattern(target: str) -> str:
    return "" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$"
