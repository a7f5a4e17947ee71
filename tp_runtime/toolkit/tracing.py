"""Records a forward function's layer calls as each rank's graphs, through the builder that the models use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tp_plugins.add import Add
from tp_plugins.columns import Columns
from tp_plugins.errors import ConfigError, RequestError
from tp_plugins.quantize import FP8
from tp_plugins.tensors import dtype_of, name_of
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.sharding import split
from tp_runtime.toolkit import checks
from tp_runtime.toolkit.params import Assignment
from tp_runtime.toolkit.pool import Pool
from tp_runtime.toolkit.weights import Weight, WeightFiles
from tp_workers.distributed import Group
from tp_workers.ir.graph import AdapterTarget, Graph, Node
from tp_workers.protocol.toolkit_messages import Entry, Needs, Run, Stage
from tp_workers.weights.loaders import AnyWeightLoader
from tp_workers.weights.sources import InlineTensor, Range, Source


@dataclass(frozen=True)
class Form:
    """What a value is, and where. Each member of `group` has all of it or, if `sharded`, a part of every section."""

    rows: tuple[int, ...]  # (tokens,) or (batch, sequence)
    sections: tuple[int, ...]  # the widths of the modules that lie side by side
    dtype: str
    group: Group
    sharded: bool = False

    @property
    def tokens(self) -> int:
        return math.prod(self.rows)

    def parts(self, rank: int) -> list[Range]:
        """The rank's columns of each section."""
        count, index = (len(self.group), self.group.index(rank)) if self.sharded else (1, 0)
        return [split(width, count)[index] for width in self.sections]

    def runs(self, rank: int) -> list[tuple[int, int]]:
        """Where each section lies in the rank's tensor."""
        return list(itertools.pairwise([0, *itertools.accumulate(map(len, self.parts(rank)))]))

    def __str__(self) -> str:
        shape = (*self.rows, sum(self.sections))
        return f"{self.dtype} {shape} {'split over' if self.sharded else 'on'} ranks {list(self.group)}"


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An activation on the ranks, while `Session.run` calls a forward function."""

    _trace: Trace
    _name: str
    _form: Form

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole, however it is split."""
        return *self._form.rows, sum(self._form.sections)

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self._form.dtype)

    def split(self) -> tuple[Value, ...]:
        """A value for each module of the layer that made this one."""
        form = self._form

        def section(index: int) -> Value:
            narrow = replace(form, sections=(form.sections[index],))
            return self._trace.emit(
                narrow, lambda builder: builder.add(Columns((form.runs(builder.rank)[index],)), x=self._name)
            )

        return tuple(map(section, range(len(form.sections)))) if len(form.sections) > 1 else (self,)

    def __add__(self, other: Value) -> Value:
        ours, theirs = self._form, trace_of(self).form_of(other, "the right side of +")
        group = tuple(rank for rank in ours.group if rank in theirs.group)
        if ours.sharded or theirs.sharded:
            alike = ours == theirs
        else:
            alike = bool(group) and (self.shape, self.dtype) == (other.shape, other.dtype)
        if not alike:
            raise RequestError(f"cannot add {ours} and {theirs}")
        form = replace(ours, group=group, sections=max(ours.sections, theirs.sections, key=len))
        return self._trace.emit(form, lambda builder: builder.add(Add(), a=self._name, b=other._name))

    def __repr__(self) -> str:
        return f"Value({self._form})"


def trace_of(x: object, fp8: bool = False) -> Trace:
    if not isinstance(x, Value):
        raise RequestError(f"a layer takes a Value, not {type(x).__name__}: pass tensors as arguments of Session.run")
    if x.dtype == FP8 and not fp8:
        raise RequestError(f"only a linear layer takes an input in FP8, and this one is {x._form}")
    return x._trace


@dataclass
class _Stage:
    tokens: int
    counts: list[int] | None = None  # until a layer with adapters says whose the tokens are
    max_rank: int = 1
    nodes: list[Node] = field(default_factory=list)
    entries: dict[int, list[Entry]] = field(default_factory=dict)
    fixed: set[str] = field(default_factory=set)  # operands whose rows are not the tokens


@dataclass
class _Rank:
    stages: list[_Stage] = field(default_factory=list)
    targets: list[AdapterTarget] = field(default_factory=list)
    groups: dict[Group, None] = field(default_factory=dict)
    weights: dict[str, AnyWeightLoader] = field(default_factory=dict)

    def stage(self, tokens: int, counts: list[int] | None, alone: bool) -> _Stage:
        """The last stage if its batch can serve these requests, or else a new one."""
        last = self.stages[-1] if self.stages else None
        if not last or alone or last.fixed or last.tokens != tokens or (counts and last.counts not in (None, counts)):
            self.stages.append(_Stage(tokens))
        self.stages[-1].counts = counts or self.stages[-1].counts
        return self.stages[-1]


class Trace:
    def __init__(self, size: int, pool: Pool, files: WeightFiles) -> None:
        self.pool, self._files = pool, files
        self.ranks = [_Rank() for _ in range(size)]
        self._sources: dict[str, Source] = {}
        self._inputs: dict[str, Tensor] = {}
        self._numbers = itertools.count()

    def group(self, given: Group | None) -> Group:
        if given and given[-1] >= len(self.ranks):
            raise ConfigError(f"tp_group names rank {given[-1]}, but the session has {len(self.ranks)} ranks")
        return given or tuple(range(len(self.ranks)))

    def form_of(self, value: object, what: str) -> Form:
        if not isinstance(value, Value) or value._trace is not self:
            raise RequestError(f"{what} must be a Value of this call of Session.run, not {value!r:.60}")
        trace_of(value)
        return value._form

    def input(self, tensor: Tensor, what: str) -> Value:
        dtype = name_of(FP8) if tensor.dtype == FP8 else checks.dtype_name(tensor.dtype, what, RequestError)
        if tensor.dim() not in (2, 3) or not tensor.shape[-1] or tensor.is_meta or tensor.layout != torch.strided:
            shapes = "[tokens, width] or [batch, sequence, width]"
            raise RequestError(f"{what} has shape {tuple(tensor.shape)}, but an input is a dense {shapes}")
        value = self._value(Form(tuple(tensor.shape[:-1]), (tensor.shape[-1],), dtype, self.group(None)))
        self._inputs[value._name] = tensor.flatten(0, -2)
        return value

    def declare(self, name: str, weight: Weight) -> None:
        """Let the builders find a weight under this name."""
        self._sources[name] = self._files.source(weight)

    def builder(self, rank: int, form: Form) -> GraphBuilder:
        return GraphBuilder(
            rank, form.group, form.dtype, lambda name, _: self._sources[name], targets=self.ranks[rank].targets
        )

    def emit(self, form: Form, describe: Callable[[GraphBuilder], str], adapters: Assignment | None = None) -> Value:
        return self.emit_many(form, 1, lambda builder: (describe(builder),), adapters)[0]

    def emit_many(
        self,
        form: Form,
        count: int,
        describe: Callable[[GraphBuilder], Sequence[str]],
        adapters: Assignment | None = None,
        fixed: Sequence[str] = (),
    ) -> tuple[Value, ...]:
        """Have every member of the group describe its part of a call, whose first targets are those of `adapters`."""
        values = tuple(self._value(form) for _ in range(count))
        for rank in form.group if form.tokens else ():
            state, builder = self.ranks[rank], self.builder(rank, form)
            first_module = len(state.targets)
            outputs = describe(builder)
            builder.close_graph("call", (), outputs)
            stage = state.stage(form.tokens, adapters.counts if adapters else None, alone=bool(fixed))
            nodes = self.keep(builder).nodes
            names = {name: f"{values[0]._name}{name}" for node in nodes for name in node.outputs}
            names.update(zip(outputs, (value._name for value in values), strict=True))
            for node in nodes:
                inputs = {role: names.get(name, name) for role, name in node.inputs.items()}
                stage.nodes.append(Node(node.op, inputs, tuple(names[name] for name in node.outputs)))
            stage.fixed.update(fixed)
            if adapters:
                stage.entries.update(enumerate(adapters.entries, first_module))
                stage.max_rank = max(stage.max_rank, adapters.max_rank)
        return values

    def keep(self, builder: GraphBuilder) -> Graph:
        """Note what the builder's graph `call` needs of its rank, and return that graph."""
        shard, state = builder.shard(), self.ranks[builder.rank]
        state.groups[builder.group] = None
        state.weights.update(shard.weights)
        return shard.graphs["call"]

    def needs(self, rank: int) -> Needs:
        return Needs(tuple(self.ranks[rank].groups), self.ranks[rank].weights)

    def command(self, rank: int, engine: str, results: Sequence[Value]) -> Run:
        wanted = [value._name for value in results if rank in _senders(value._form)]
        needed, stages = set(wanted), []
        for stage in reversed(self.ranks[rank].stages):
            made = [name for node in stage.nodes for name in node.outputs]
            read = dict.fromkeys(name for node in stage.nodes for name in node.inputs.values())
            inputs = [name for name in read if name.startswith("$") and name not in made and name not in stage.fixed]
            outputs = [name for name in made if name in needed or name not in read]
            graph = Graph(tuple(inputs), tuple(stage.nodes), tuple(outputs))
            stages.append(Stage(graph, stage.counts or [stage.tokens], stage.entries, stage.max_rank))
            needed.update(read)
        tensors = {name: InlineTensor.of(tensor) for name, tensor in self._inputs.items() if name in needed}
        return Run(engine, self.needs(rank), tensors, stages[::-1], wanted)

    def _value(self, form: Form) -> Value:
        if (
            form.tokens > checks.MAX_TOKENS
            or form.tokens * sum(form.sections) * dtype_of(form.dtype).itemsize > checks.MAX_BYTES
        ):
            raise RequestError(f"a value has at most {checks.MAX_TOKENS} rows and 2 GiB, but this one is {form}")
        return Value(self, f"${next(self._numbers)}", form)


def assemble(value: Value, replies: Sequence[dict[str, InlineTensor]]) -> Tensor:
    """The whole of a value, from each rank's outputs."""
    form = value._form
    parts = {rank: replies[rank][value._name].tensor() for rank in _senders(form)}
    columns = [
        part[:, slice(*form.runs(rank)[index])] for index in range(len(form.sections)) for rank, part in parts.items()
    ]
    return torch.cat(columns, dim=1).view(value.shape) if parts else torch.empty(value.shape, dtype=value.dtype)


def _senders(form: Form) -> Group:
    return () if not form.tokens else form.group if form.sharded else form.group[:1]
