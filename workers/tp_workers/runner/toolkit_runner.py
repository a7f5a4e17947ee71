"""A rank that runs the layer toolkit's graphs."""

from __future__ import annotations

from collections import ChainMap, OrderedDict
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from tp_plugins.adapter_table import AdapterTable, ModuleWeights
from tp_plugins.batch import ForwardBatch, Sequences
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_workers import backends
from tp_workers.adapters.base import NORM_ROWS, dense_parts, inverse_norms, merged_squares
from tp_workers.distributed import Communicator, Group
from tp_workers.protocol.toolkit_messages import Done, Entry, Free, Gain, Needs, Put, Run, Stage, ToolkitCommand
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files, InlineTensor

_PROGRAMS = 256  # the most recently used are kept


class ToolkitRunner:
    """Holds weights by name and adapter tensors by pointer. The driver has checked every command."""

    def __init__(self, device: torch.device, files: Files, connect: Callable[[Group], Communicator]) -> None:
        self._device, self._connect = device, connect
        self._communicators: dict[Group, Communicator] = {}
        self._context = Context(device, files, self._communicators)
        self._loaded: set[str] = set()
        self._weights: dict[str, Tensor] = {}
        self._pool: dict[int, Tensor] = {}
        self._values: ChainMap[str, Tensor] = ChainMap({}, self._weights)  # the first map lasts for one run
        self._programs: OrderedDict[bytes, backends.Program] = OrderedDict()

    def dispatch(self, command: ToolkitCommand) -> Done:
        match command:
            case Put():
                self._provide(command.needs)
                self._pool |= {pointer: self._tensor(tensor) for pointer, tensor in command.tensors.items()}
                if command.gain:
                    self._pool[command.gain.pointer] = self._gain(command.gain)
            case Free():
                for pointer in command.pointers:
                    self._pool.pop(pointer, None)  # a rank outside the layer's group never had it
            case Run():
                return self._run(command)
        return Done()

    def _provide(self, needs: Needs) -> None:
        for group in needs.groups:
            if group not in self._communicators:
                self._communicators[group] = self._connect(group)
        for name, loader in needs.weights.items():
            if name not in self._loaded:
                self._weights.update({f"{name}:{role}": x for role, x in loader.load(self._context).items()})
                self._loaded.add(name)

    def _tensor(self, inline: InlineTensor) -> Tensor:
        return inline.tensor().to(self._device)

    def _gain(self, gain: Gain) -> Tensor:
        target, a, b = gain.target, self._tensor(gain.a), self._tensor(gain.b)
        squares = merged_squares((rows for _, rows in dense_parts(target, self._weights, NORM_ROWS)), b, a, dim=1)
        if target.summed_over:
            squares = self._communicators[target.summed_over].all_reduce(squares)
        return self._tensor(gain.magnitude) * inverse_norms(squares)

    def _run(self, run: Run) -> Done:
        self._provide(run.needs)
        values = self._values
        values.update({name: self._tensor(tensor) for name, tensor in run.inputs.items()})
        for stage in run.stages:
            graph = stage.graph
            results = self._program(run.engine, stage)(self._batch(stage), *(values[name] for name in graph.inputs))
            values.update(zip(graph.outputs, results, strict=True))
        done = Done({name: InlineTensor.of(values[name]) for name in run.outputs})
        values.clear()
        return done

    def _program(self, engine: str, stage: Stage) -> backends.Program:
        """A backend may rely on every shape and type, except the number of rows in the graph's inputs."""
        graph = stage.graph
        read = {name: self._values.get(name) for node in graph.nodes for name in node.inputs.values()}
        specs = [(x.shape[name in graph.inputs :], str(x.dtype)) for name, x in read.items() if x is not None]
        key = msgspec.msgpack.encode((engine, graph, [(tuple(shape), dtype) for shape, dtype in specs]))
        program = self._programs.pop(key, None) or backends.build(engine, graph, self._values, self._context)
        self._programs[key] = program
        if len(self._programs) > _PROGRAMS:
            self._programs.popitem(last=False)
        return program

    def _batch(self, stage: Stage) -> ForwardBatch:
        """Requests with the same entries share a slot of the table."""
        requests = [tuple(entries[index] for entries in stage.entries.values()) for index in range(len(stage.counts))]
        adapter_slots = {adapter: adapter_slot for adapter_slot, adapter in enumerate(dict.fromkeys(requests), 1)}
        last = max([0, *stage.entries, *(getattr(node.op, "module", 0) for node in stage.graph.nodes)])
        table = AdapterTable(len(adapter_slots), 1 + last, stage.max_rank, self._device)
        for adapter, adapter_slot in adapter_slots.items():
            table.assign(adapter_slot, dict(zip(stage.entries, map(self._module_weights, adapter), strict=True)))
        tokens, count = sum(stage.counts), len(stage.counts)
        sequences = Sequences(
            [0] * tokens, stage.counts, [0] * count, [adapter_slots[request] for request in requests], [[]] * count
        )
        return MetadataBuilder(Limits(tokens, count), table).build(sequences)

    def _module_weights(self, entry: Entry) -> ModuleWeights:
        a, b = (self._pool[pointer][entry.index] if pointer else None for pointer in (entry.a, entry.b))
        return ModuleWeights(a, b, gain=self._pool[entry.gain] if entry.gain else None)
