"""TensorRT builds plans without a GPU but cannot load them. This stands in for its runtime alone."""

import types
from unittest import mock

import torch


class Context:
    """Reads and writes the addresses that it is given, through the references of the segment's nodes."""

    def __init__(self, segment, profile):
        self._segment, self._profile, self._addresses, self._rows = segment, profile, {}, 1

    def set_input_shape(self, name, shape):
        if self._segment.ports[name].dynamic:
            self._rows = shape[0]
            assert self._profile.least <= self._rows <= self._profile.most
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_device_memory(self, address, size):
        pass

    def execute_async_v3(self, stream):
        from tp_workers.backends.tensorrt.adapter import _borrow

        graph, ports = self._segment.graph, self._segment.ports
        bound = {x: _borrow(at, ports[x].at(self._rows), torch.device("cpu")) for x, at in self._addresses.items()}
        values = {name: bound[name] for name in graph.inputs}
        for node in graph.nodes:
            inputs = {role: values[name] for role, name in node.inputs.items()}
            values.update(zip(node.outputs, node.op.reference(None, inputs), strict=True))
        for name in graph.outputs:
            bound[name].copy_(values[name])
        return True


def run_plans_on_the_cpu(monkeypatch):
    """Every plan is still built by TensorRT, or taken from the cache. Plugins run their references."""
    from tp_workers.backends import tensorrt
    from tp_workers.backends.tensorrt import device, execution

    load = execution.Plans._engine

    def engine(plans, key, segment, profile):
        def deserialize(data):
            stand_in = mock.Mock(
                device_memory_size_v2=256,
                create_execution_context=lambda config: Context(segment.tuned(profile), profile),
            )
            stand_in.create_runtime_config().create_runtime_cache().serialize.return_value = b""
            return stand_in

        plans._runtime = types.SimpleNamespace(deserialize_cuda_engine=deserialize)
        return load(plans, key, segment, profile)

    monkeypatch.setattr(execution.Plans, "_engine", engine)
    monkeypatch.setattr(tensorrt, "launch", lambda plugin, batch, inputs, allocate: plugin.reference(batch, inputs))
    monkeypatch.setattr(device, "runtime", mock.Mock())
    monkeypatch.setattr(device, "_checked", lambda result: 0)
    monkeypatch.setattr(device, "is_capturing", lambda stream: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=0))
