"""At start, a GPU rank checks on its own card and weights that a token's result does not depend on its batch."""

from __future__ import annotations

import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tp_plugins.adapter_table import USUAL_RANK
from tp_plugins.batch import BLOCK_SIZE, ForwardBatch, Sequences
from tp_plugins.cache import blocks_per_sequence, make_block_tables
from tp_plugins.contract import Plugin, Tensors
from tp_plugins.errors import ConfigError
from tp_plugins.invariant.metadata import SEGMENT
from tp_plugins.metadata import Capacity
from tp_workers.backends import Program
from tp_workers.backends.overlap import Apply
from tp_workers.protocol.messages import MAX_LOGITS_ROWS
from tp_workers.runner.cache_pool import CachePool
from tp_workers.runner.kernel_check import KernelCheck, _choose
from tp_workers.runner.lm_head import RANK_LIMITS, LMHead

_LENGTH = 2 * SEGMENT + 27  # the last token has three segments, and ends within a KV block
_NEIGHBOUR_TOKENS = 3


class _Trace(NamedTuple):
    """The first output of each plugin for a step's last token, and the hidden states of the sequence's tokens."""

    outputs: list[tuple[str, Tensor]]
    hidden: Tensor


class InvarianceCheck(KernelCheck):
    """It prefills one sequence, and then computes its last tokens again in other batches.

    Those have other sizes, decode or prefill, a neighbour that moves its rows, and the kernels of higher LoRA ranks.
    """

    def verify(self, body: Program, capacities: Sequence[Capacity], lm_head: LMHead) -> None:
        """Raises `ConfigError` if any bit differs. `capacities` are those whose kernels have been compiled."""
        start, shard, groups = time.perf_counter(), self._config.shard, self._config.limits.groups
        kv_cache = {name: self._stored[name] for name in shard.cache_tensors()}
        blocks = 2 * blocks_per_sequence(groups, -(-self._length // BLOCK_SIZE))
        self._stored.update(CachePool(shard, groups, blocks, self._device).tensors)
        faults = []
        try:
            for rank_limit in self._table.possible_rank_limits:
                self._table.assign(1, self._adapter(rank_limit))
                faults += self._check_body(body, capacities, rank_limit)
                faults += self._check_head(lm_head)
        finally:
            self._table.assign(1, {})
            self._stored.update(kv_cache)
        logging.getLogger("tp_runtime").debug("The check of batch invariance took %.2f s", time.perf_counter() - start)
        if faults:
            import triton

            card = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "the CPU"
            raise ConfigError(
                f"batch_invariant=True does not hold on {card}, with torch {torch.__version__} and Triton "
                f"{triton.__version__}. {len(faults)} comparisons failed, first {'; '.join(faults[:4])}. "
                "Try another dtype, or other versions of torch and Triton"
            )

    @functools.cached_property
    def _length(self) -> int:
        positions = [len(tensor) for name, tensor in self._stored.items() if name.endswith(":angles")]
        return min(_LENGTH, self._config.limits.blocks_each * BLOCK_SIZE, *positions)

    def _check_body(self, body: Program, capacities: Sequence[Capacity], own_limit: int) -> list[str]:
        largest = max(capacities, key=lambda capacity: (capacity.prefills, capacity.tokens))
        chunk = largest.tokens if largest.prefills else 1
        steps = [
            self._step(body, largest, own_limit, start, min(start + chunk, self._length), neighbour=0)
            for start in range(0, self._length, chunk)
        ]
        expected, faults = _Trace(steps[-1].outputs, torch.cat([step.hidden for step in steps])), []
        if not expected.hidden.isfinite().any():
            faults.append("every hidden state overflowed, which leaves nothing to compare")
        for rank_limit in (limit for limit in self._table.possible_rank_limits if limit >= own_limit):
            for capacity in capacities if rank_limit == USUAL_RANK else _choose(capacities):
                room = capacity.tokens if capacity.prefills else min(capacity.tokens, 2)
                neighbour = min(_NEIGHBOUR_TOKENS, room // 2, self._length) * (self._config.limits.sequences > 1)
                count = min(room - neighbour, self._length)
                found = self._step(body, capacity, rank_limit, self._length - count, self._length, neighbour)
                if culprit := _first_difference(found, expected):
                    kind = "prefill" if capacity.prefills else "decode"
                    faults.append(
                        f"{culprit} in a {kind} step of {capacity.tokens} tokens, with the kernels for LoRA rank "
                        f"{min(rank_limit, self._table.max_rank)}"
                    )
        return faults

    def _step(
        self, body: Program, capacity: Capacity, rank_limit: int, start: int, stop: int, neighbour: int
    ) -> _Trace:
        """Positions `start` to `stop` of the sequence, after `neighbour` tokens of the base model's."""
        counts, starts, groups = [neighbour, stop - start], [0, start], self._config.limits.groups
        tables = make_block_tables(groups, starts, counts, -(-self._length // BLOCK_SIZE))
        positions = [*range(neighbour), *range(start, stop)]
        tokens = [(1 + position) * 7919 * 7919 % self._config.vocabulary[-1].stop for position in positions]
        if neighbour:
            sequences = Sequences(tokens, counts, starts, [0, 1], tables)
        else:
            sequences = Sequences(tokens, counts[1:], starts[1:], [1], tables[1::2])
        outputs = []

        def observe(apply: Apply, plugin: Plugin, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
            results = apply(plugin, batch, inputs)
            outputs.append((type(plugin).__name__, results[0][len(tokens) - 1].clone()))
            return results

        batch = dataclasses.replace(self._metadata_builder.build(sequences, capacity), rank_limit=rank_limit)
        (hidden,) = body(batch, batch.tokens, observer=observe)
        return _Trace(outputs, hidden[neighbour : len(tokens)].clone())

    def _check_head(self, lm_head: LMHead) -> list[str]:
        """One row of the base model's and one of the adapter's, alone and at the two ends of each size of batch."""
        hidden, faults = self._randn(2, self._config.shard.hidden_size), []
        plain = lm_head.plain(lm_head.base_batch, hidden[:1])[0][0]
        adapted = lm_head.adapted(lm_head.batch([1]), hidden[1:].clone())[0][0]
        for rows in (MAX_LOGITS_ROWS >> halvings for halvings in range(MAX_LOGITS_ROWS.bit_length() - 1)):
            x = hidden.repeat_interleave(rows // 2, dim=0)
            batch = lm_head.batch([0] * (rows // 2) + [1] * (rows // 2))
            same = _equal(lm_head.plain(lm_head.base_batch, x)[0][rows // 2 - 1], plain)
            for rank_limit in (limit for limit in RANK_LIMITS if limit >= batch.rank_limit):
                logits = lm_head.adapted(dataclasses.replace(batch, rank_limit=rank_limit), x)[0]
                same &= _equal(logits[0], plain) and _equal(logits[-1], adapted)
            if not same:
                faults.append(f"the LM head on {rows} rows")
        return faults


def _first_difference(found: _Trace, expected: _Trace) -> str | None:
    for (name, ours), (_, theirs) in zip(found.outputs, expected.outputs, strict=True):
        if not _equal(ours, theirs):
            return name
    return None if _equal(found.hidden, expected.hidden[-len(found.hidden) :]) else "the hidden states"


def _equal(first: Tensor, second: Tensor) -> bool:
    """Float16 may overflow on these made-up tokens, and NaN does not equal itself."""
    return first.shape == second.shape and (
        torch.equal(first, second) or torch.equal(first.nan_to_num(), second.nan_to_num())
    )
