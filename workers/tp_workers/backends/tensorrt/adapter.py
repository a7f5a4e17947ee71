"""Presents every plugin of the registry to TensorRT as an `IPluginV3`."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from tp_plugins.adapter_table import GENERAL, AdapterTable
from tp_plugins.batch import ForwardBatch, Sequences
from tp_plugins.contract import Plugin, Tensors, TensorSpec
from tp_plugins.errors import ConfigError
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_plugins.registry import AnyPlugin
from tp_plugins.tensors import dtype_of
from tp_workers.backends.tensorrt.library import TYPES, trt
from tp_workers.backends.tensorrt.ports import PROBES, TOKENS, Port

NAMESPACE = "tp_runtime"
VERSION = "1"
_NUMBERS = {int: (np.int64, "INT64"), bool: (np.int8, "INT8"), float: (np.float64, "FLOAT64")}
_USUAL_SEQUENCES = _MAX_RANK = 256
_call: contextvars.ContextVar[tuple[ForwardBatch, Tensors]] = contextvars.ContextVar("call")


class Wiring(msgspec.Struct, frozen=True):
    """A plugin's inputs by role. Those that are not `resident` are the layer's inputs, in this order."""

    ports: dict[str, Port]
    resident: dict[str, str] = {}  # role -> the name of a weight or cache
    workspace: int = 0  # bytes that TensorRT was asked for

    @property
    def passed(self) -> list[str]:
        return [role for role in self.ports if role not in self.resident]


@contextlib.contextmanager
def calling(batch: ForwardBatch, resident: Tensors) -> Iterator[None]:
    """What plugin layers see while a plan is enqueued. TensorRT has no way to pass them more than tensors."""
    token = _call.set((batch, resident))
    try:
        yield
    finally:
        _call.reset(token)


class _Fields:
    """Numbers are numeric fields, and the rest are JSON text. A field only points to its data, so this keeps it."""

    def __init__(self, kind: type[Plugin], values: Mapping[str, Any]) -> None:
        self._fields = [self._field(name, type_, values) for name, type_ in _field_types(kind).items()]
        self.collection = trt.PluginFieldCollection(self._fields)

    @staticmethod
    def _field(name: str, type_: Any, values: Mapping[str, Any]) -> Any:
        dtype, field_type = _NUMBERS.get(type_, (np.int8, "CHAR"))
        if name not in values:
            data = np.empty(0, dtype)
        elif type_ in _NUMBERS:
            data = np.array([values[name]], dtype)
        else:
            data = np.frombuffer(msgspec.json.encode(values[name]), dtype)
        return trt.PluginField(name, data, getattr(trt.PluginFieldType, field_type))

    @staticmethod
    def read(kind: type[Plugin], collection: Any) -> dict[str, Any]:
        types, values = _field_types(kind), {}
        for field in collection:
            if (type_ := types.get(field.name)) is None:
                raise ConfigError(f"the plugin {kind.__name__} has no field {field.name}; it has {', '.join(types)}")
            data = field.data
            values[field.name] = type_(data[0]) if type_ in _NUMBERS else msgspec.json.decode(bytes(data), type=type_)
        return values


def _field_types(kind: type[Plugin]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)} | {"wiring": Wiring}


class Layer(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[name-defined]
    """One plugin in one place of a graph."""

    def __init__(self, op: Plugin, wiring: Wiring, phase: Any) -> None:
        for base in Layer.__bases__:
            base.__init__(self)  # type: ignore[misc]
        self.op, self.wiring, self._phase = op, wiring, phase
        probed = zip(*(op.outputs(self._specs(tokens)) for tokens in PROBES), strict=True)
        outputs = [Port.fitting(specs) for specs in probed]
        if None in outputs:
            raise ConfigError(f"{op} cannot be a layer: the form of its outputs changes with the token count")
        self._outputs = typing.cast(list[Port], outputs)
        self._inputs = [wiring.ports[role] for role in wiring.passed]
        self.plugin_name, self.plugin_namespace, self.plugin_version = type(op).__name__, NAMESPACE, VERSION
        self.num_outputs = len(outputs)

    def get_capability_interface(self, capability: Any) -> Layer:
        return self

    def clone(self) -> Layer:
        return Layer(self.op, self.wiring, self._phase)

    def attach_to_context(self, context: Any) -> Layer:
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        self._fields = _Fields(type(self.op), msgspec.structs.asdict(self.op) | {"wiring": self.wiring})
        return self._fields.collection

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [TYPES[dtype_of(port.dtype)] for port in self._outputs]

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
        return [
            trt.DimsExprs([self._tokens(inputs) if size == TOKENS else builder.constant(size) for size in port.shape])
            for port in self._outputs
        ]

    def supports_format_combination(self, position: int, in_out: Sequence[Any], num_inputs: int) -> bool:
        if num_inputs != len(self._inputs):
            return False
        port, desc = (self._inputs + self._outputs)[position], in_out[position].desc
        return desc.format == trt.TensorFormat.LINEAR and desc.type == TYPES[dtype_of(port.dtype)]

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._check([tuple(desc.max) for desc in inputs])

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._check([tuple(desc.dims) for desc in inputs])

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        """Enough for the default limits on sequences and adapter rank, which a plan does not know."""
        tokens = self._tokens([tuple(desc.max) for desc in inputs])
        size = self.op.workspace(_usual_batch(tokens), self._specs(tokens))
        self.wiring = msgspec.structs.replace(self.wiring, workspace=size)
        return size

    def set_tactic(self, tactic: int) -> None:
        """A plugin chooses its own kernel, so there is only the default tactic."""

    def enqueue(
        self,
        input_descs: Sequence[Any],
        output_descs: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        if self._phase == trt.TensorRTPhase.BUILD:
            return  # the builder is timing its choices, and there is no batch
        batch, resident = _call.get()
        device, tokens = batch.tokens.device, self._tokens([tuple(desc.dims) for desc in input_descs])
        tensors = {role: resident[name] for role, name in self.wiring.resident.items()}
        for role, address in zip(self.wiring.passed, inputs, strict=True):
            tensors[role] = _borrow(address, self.wiring.ports[role].at(tokens), device)
        results = [_borrow(at, port.at(tokens), device) for at, port in zip(outputs, self._outputs, strict=True)]
        size = self.op.workspace(batch, {role: TensorSpec.of(tensor) for role, tensor in tensors.items()})
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(stream)) if device.type == "cuda" else contextlib.nullcontext()
        ):
            scratch = TensorSpec((size,), torch.uint8)
            fits = 0 < size <= self.wiring.workspace
            self.op.launch(
                batch, tensors, results, _borrow(workspace, scratch, device) if fits else scratch.empty(device)
            )

    def _specs(self, tokens: int) -> dict[str, TensorSpec]:
        return {role: port.at(tokens) for role, port in self.wiring.ports.items()}

    def _tokens(self, shapes: Sequence[Any]) -> Any:
        """The token count in these shapes of the inputs, as a number or as TensorRT's expression."""
        pairs = zip(shapes, self._inputs, strict=True)
        return next((shape[port.shape.index(TOKENS)] for shape, port in pairs if port.dynamic), 1)

    def _check(self, shapes: list[tuple[int, ...]]) -> None:
        expected = [port.at(self._tokens(shapes)).shape for port in self._inputs]
        if shapes != expected:
            raise ConfigError(f"{self.plugin_name} was made for inputs of shapes {expected}, not {shapes}")


class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined]
    """Makes the layers of one plugin class, both for the builder and from the fields stored in a plan."""

    def __init__(self, kind: type[Plugin]) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self._kind, self._fields = kind, _Fields(kind, {})
        self.name, self.plugin_namespace, self.plugin_version = kind.__name__, NAMESPACE, VERSION
        self.field_names = self._fields.collection

    def create_plugin(self, name: str, collection: Any, phase: Any) -> Layer:
        values = _Fields.read(self._kind, collection)
        try:
            wiring = values.pop("wiring")
            return Layer(self._kind(**values), wiring, phase)
        except (KeyError, TypeError) as error:
            raise ConfigError(f"the plugin {self.name} lacks a field or an input: {error}") from error


@functools.cache
def register() -> dict[type[Plugin], Creator]:
    """Put a creator for every plugin in TensorRT's registry, which does not keep them alive."""
    creators = {kind: Creator(kind) for kind in typing.get_args(AnyPlugin)}
    for creator in creators.values():
        if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
            raise ConfigError(f"TensorRT's registry already has a plugin {NAMESPACE}::{creator.name}")
    return creators


def create(op: Plugin, wiring: Wiring) -> Layer:
    """A layer for the builder, made from its fields as it will be when the plan is loaded."""
    fields = _Fields(type(op), msgspec.structs.asdict(op) | {"wiring": wiring})
    return register()[type(op)].create_plugin(type(op).__name__, fields.collection, trt.TensorRTPhase.BUILD)


def _borrow(address: int, spec: TensorSpec, device: torch.device) -> Tensor:
    """A tensor over memory that TensorRT owns."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, spec.nbytes)
    return torch.empty(0, dtype=spec.dtype, device=device).set_(storage).view(spec.shape)


@functools.cache
def _usual_batch(tokens: int) -> ForwardBatch:
    table = AdapterTable(1, 1, _MAX_RANK, torch.device("cpu"))
    metadata_builder = MetadataBuilder(Limits(tokens, min(tokens, _USUAL_SEQUENCES), 1), table)
    batch = metadata_builder.build(
        Sequences([0], [1], [0], [0], [[0]]), metadata_builder.capacity(tokens, prefill=True)
    )
    return dataclasses.replace(batch, rank_limit=GENERAL)
