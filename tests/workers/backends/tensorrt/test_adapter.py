"""The IPluginV3 adapter, against TensorRT's own registry and classes, which exist even without plugin layers."""

import types
import typing

import msgspec
import numpy as np
import pytest
import torch

from tests.support.kernels import adapter_table, assert_close, make_batch, randn
from tests.support.local import LocalRank
from tests.support.models import ALL_FAMILIES
from tp_plugins.contract import TensorSpec
from tp_plugins.dora import Dora
from tp_plugins.errors import ConfigError
from tp_plugins.gemm import Gemm
from tp_plugins.lora import Lora
from tp_plugins.norm import RmsNorm
from tp_plugins.registry import AnyPlugin
from tp_plugins.tensors import dtype_of
from tp_workers.backends.tensorrt import adapter
from tp_workers.backends.tensorrt.adapter import Wiring
from tp_workers.backends.tensorrt.cutting import cut
from tp_workers.backends.tensorrt.library import LOG, TYPES, trt
from tp_workers.backends.tensorrt.lowering import define
from tp_workers.backends.tensorrt.ports import TOKENS, Port
from tp_workers.ir.fusion import fuse

HALF = {"x": Port((TOKENS, 90), "float16"), "y": Port((TOKENS, 103), "float16")}
LORA = Lora(0, (70, 33))


def creator(name):
    adapter.register()
    return trt.get_plugin_registry().get_creator(name, adapter.VERSION, adapter.NAMESPACE)


def reloaded(layer):
    """As TensorRT does when it stores a plan and loads it: the fields' bytes are copied, and the layer made again."""
    arrays = [(field.name, np.array(field.data), field.type) for field in layer.get_fields_to_serialize()]
    fields = trt.PluginFieldCollection([trt.PluginField(*field) for field in arrays])
    return creator(layer.plugin_name).create_plugin("layer", fields, trt.TensorRTPhase.RUNTIME)


def described(spec, form=trt.TensorFormat.LINEAR):
    desc, dynamic = trt.PluginTensorDesc(), trt.DynamicPluginTensorDesc()
    desc.dims, desc.type, desc.format = spec.shape, TYPES[spec.dtype], form
    dynamic.desc, dynamic.min, dynamic.opt, dynamic.max = desc, spec.shape, spec.shape, spec.shape
    return dynamic


@pytest.mark.parametrize("kind", typing.get_args(AnyPlugin))
def test_every_plugin_has_a_creator_in_the_registry_that_lists_its_fields(kind):
    found = creator(kind.__name__)
    assert isinstance(found, trt.IPluginCreatorV3One)
    assert [field.name for field in found.field_names] == [*kind.__struct_fields__, "wiring"]


def test_a_layer_from_fields_written_by_hand_has_the_three_capabilities():
    arrays = {
        "module": (np.array([3], np.int32), trt.PluginFieldType.INT32),
        "widths": (np.frombuffer(b"[70, 33]", np.int8), trt.PluginFieldType.CHAR),
        "wiring": (np.frombuffer(msgspec.json.encode(Wiring(HALF)), np.int8), trt.PluginFieldType.CHAR),
    }
    fields = [trt.PluginField(name, *field) for name, field in arrays.items()]
    layer = creator("Lora").create_plugin("q", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    assert (layer.op, layer.num_outputs, layer.plugin_name) == (Lora(3, (70, 33)), 1, "Lora")
    bases = {"CORE": trt.IPluginV3OneCore, "BUILD": trt.IPluginV3OneBuild, "RUNTIME": trt.IPluginV3OneRuntime}
    for name, base in bases.items():
        assert isinstance(layer.get_capability_interface(getattr(trt.PluginCapabilityType, name)), base)
    for copy in (layer.clone(), layer.attach_to_context(None)):
        assert copy is not layer and (copy.op, copy.wiring) == (layer.op, layer.wiring)
    with pytest.raises(ConfigError, match="Lora lacks a field"):
        creator("Lora").create_plugin("q", trt.PluginFieldCollection(fields[1:]), trt.TensorRTPhase.BUILD)
    with pytest.raises(ConfigError, match="Gemm has no field module"):
        creator("Gemm").create_plugin("q", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)


def test_formats_types_and_shapes_are_checked():
    layer = adapter.create(LORA, Wiring(HALF))
    specs = [port.at(7) for port in (*HALF.values(), HALF["y"])]
    good = [described(spec) for spec in specs]
    assert layer.get_output_data_types([trt.DataType.HALF] * 2) == [trt.DataType.HALF]
    for position, spec in enumerate(specs):
        assert layer.supports_format_combination(position, good, 2)
        for bad in (described(spec, trt.TensorFormat.CHW2), described(TensorSpec(spec.shape, torch.float32))):
            assert not layer.supports_format_combination(position, [*good[:position], bad], 2)
    layer.configure_plugin(good[:2], good[2:])
    with pytest.raises(ConfigError, match=r"\(7, 103\)\], not .*\(8, 103\)"):
        layer.on_shape_change([good[0].desc, described(HALF["y"].at(8)).desc], [good[2].desc])


def test_outputs_whose_form_depends_on_the_token_count_are_refused():
    with pytest.raises(ConfigError, match="changes with the token count"):
        adapter.create(Gemm(partials=True), Wiring({"x": HALF["x"], "weight": Port((64, 90), "float16")}))


@pytest.mark.parametrize("reserve", [False, True])
@pytest.mark.parametrize("op", [Gemm(), LORA, Dora(0, (70, 33)), RmsNorm(2, 1e-5)], ids=lambda op: type(op).__name__)
def test_enqueue_works_on_tensorrts_pointers_and_stream(kernel_device, op, reserve):
    batch, _ = make_batch("decode", adapter_table(kernel_device, 90, LORA.widths))
    shapes = {
        Gemm: {"x": (5, 90), "weight": (103, 90)},
        Lora: {"x": (5, 90), "y": (5, 103)},
        Dora: {"y": (5, 103)},
        RmsNorm: {"x": (5, 90), "weight": (90,)},
    }[type(op)]
    tensors = {role: randn(*shape, device=kernel_device) for role, shape in shapes.items()}
    ports = {
        role: (Port.fixed if role == "weight" else Port.per_token)(TensorSpec.of(x)) for role, x in tensors.items()
    }
    layer = adapter.create(op, Wiring(ports, {"weight": "stored"} if "weight" in tensors else {}))
    inputs, expected = [tensors[role] for role in layer.wiring.passed], op.reference(batch, tensors)
    outputs = [torch.full_like(y, float("nan")) for y in expected]
    descs = [[described(TensorSpec.of(x)) for x in side] for side in (inputs, outputs)]
    size = layer.get_workspace_size(*descs) if reserve else 0
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=kernel_device)
    stream = torch.cuda.Stream() if kernel_device.type == "cuda" else None
    if stream:
        torch.cuda.synchronize()
    arguments = [[port.desc for port in side] for side in descs]
    arguments += [[x.data_ptr() for x in side] for side in (inputs, outputs)]
    layer.enqueue(*arguments, 0, 0)  # the builder's timing runs have no batch
    with adapter.calling(batch, {"stored": tensors.get("weight")}):
        reloaded(layer).enqueue(*arguments, workspace.data_ptr(), stream.cuda_stream if stream else 0)
    if stream:
        stream.synchronize()
    for ours, theirs in zip(outputs, expected, strict=True):
        assert_close(ours, theirs, ours.dtype)
    assert (workspace != 0xFF).any() == (reserve and op is LORA)


class WithPluginLayers:
    """A real graph, in which a plugin layer's outputs are stood in for by inputs of the shapes that it declares."""

    def __init__(self):
        self._builder = trt.Builder(LOG)
        self._graph = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.plugins, self.outputs = [], []

    def __getattr__(self, name):
        return getattr(self._graph, name)

    def mark_output(self, tensor):
        self.outputs.append(tensor)

    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        assert [(tuple(x.shape), x.dtype) for x in inputs] == [
            (port.shape, TYPES[dtype_of(port.dtype)]) for port in map(plugin.wiring.ports.get, plugin.wiring.passed)
        ]
        shapes = plugin.get_output_shapes([tuple(x.shape) for x in inputs], [], types.SimpleNamespace(constant=int))
        kinds = plugin.get_output_data_types([x.dtype for x in inputs])
        self.plugins.append(plugin)
        made = [
            self.add_input(f"{len(self.plugins)}.{index}", kind, shape)
            for index, (kind, shape) in enumerate(zip(kinds, shapes, strict=True))
        ]
        return types.SimpleNamespace(get_output=made.__getitem__)


@pytest.mark.parametrize(
    ("family", "quantization"), [*((family, None) for family in ALL_FAMILIES), ("gemma4", "fp8"), ("mistral", "w4a8")]
)
def test_with_plugin_layers_a_whole_model_lowers_to_one_network(zoo, monkeypatch, family, quantization):
    monkeypatch.setattr(trt, "DimsExprs", tuple)  # only the builder can make the expressions that the real one holds
    rank = LocalRank(zoo.model(family), torch.device("cpu"), dtype="bfloat16", quantization=quantization)
    given = {name: Port.fixed(TensorSpec.of(x)) for name, x in rank.stored.items()}
    fused = fuse(rank.build.shard.graphs["body"])
    (node,) = cut(fused, given | {"tokens": Port((TOKENS,), "int32")}, plugin_layers=True).nodes
    define(graph := WithPluginLayers(), node.op)
    assert [(tuple(y.shape), y.dtype) for y in graph.outputs] == [((TOKENS, 96), trt.DataType.BF16)]
    assert [type(layer.op) for layer in graph.plugins] == [type(n.op) for n in fused.nodes if type(n.op) is not Gemm]
    for layer in graph.plugins:
        again = reloaded(layer)
        assert (again.op, again.wiring) == (layer.op, layer.wiring)
        assert set(layer.wiring.resident.values()) <= set(node.inputs) & set(rank.stored)
