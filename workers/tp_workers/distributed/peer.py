"""`all_reduce="peer"`: maps the ranks' buffers into one another, checks the sums, and reports waits that timed out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import msgspec
import torch

from tp_plugins.all_reduce import LINE, Layout, PeerBuffers, ordered_sum
from tp_plugins.errors import ConfigError, RankError
from tp_plugins.launcher import Launcher
from tp_workers.distributed import Communicator
from tp_workers.processes import machine

_MAX_ROWS = 128
_MAX_SENT_BYTES = 4 << 20  # by one rank to all its peers. A ring sends less than twice the message, so it wins beyond
_CHECK_TIMEOUT = 20.0  # seconds. Where a machine drops writes between its GPUs, the check ends this way
_START_TIMEOUT = 900.0  # seconds, as the driver allows: while they start, one rank may compile for much longer
_RECORD_BYTES = 512
_ADVICE = "use all_reduce='nccl'"


class Member(msgspec.Struct, frozen=True):
    machine: str
    gpu: str  # its UUID
    multiprocessors: int


def choose_layout(members: Sequence[Member], row_bytes: int) -> Layout:
    """A row's thread block spins until its peers' have run, so there are no more rows than can all run at once."""
    if strangers := [rank for rank, member in enumerate(members) if member.machine != members[0].machine]:
        raise ConfigError(
            f"all_reduce='peer' needs all ranks on one node, in one container, and rank {strangers[0]} is not with "
            f"rank 0; {_ADVICE}"
        )
    slot_bytes = -(-row_bytes // LINE) * LINE
    worthwhile = _MAX_SENT_BYTES // ((len(members) - 1) * slot_bytes)
    return Layout(len(members), min(_MAX_ROWS, worthwhile, *(one.multiprocessors for one in members)), slot_bytes)


def raise_if_timed_out(failure: int) -> None:
    if failure:
        raise RankError(f"an all-reduce over peer memory timed out waiting for rank {failure - 1} of the group")


class PeerGroup:
    """Made, and closed, by every member of `nccl`, for rows of up to `width` numbers."""

    def __init__(self, nccl: Communicator, rank: int, device: torch.device, width: int, dtype: torch.dtype) -> None:
        from tp_workers.distributed.ipc import IpcMemory  # it needs CuPy

        self._nccl, self._device = nccl, device
        card = torch.cuda.get_device_properties(device)
        member = msgspec.json.encode(Member(machine(), str(card.uuid), card.multi_processor_count))
        members = [msgspec.json.decode(record, type=Member) for record in self._gather(member)]
        self.shares_gpus = len({one.gpu for one in members}) < len(members)
        layout = choose_layout(members, width * dtype.itemsize)
        memory = self._memory = IpcMemory(layout.nbytes, device)
        addresses = []
        for peer, handle in enumerate(self._gather(memory.handle)):  # which also waits until every buffer is zeroed
            try:
                addresses.append(memory.words.data_ptr() if peer == rank else memory.map(handle))
            except RuntimeError as error:
                raise ConfigError(
                    f"all_reduce='peer' needs peer access between the GPUs, and {device} cannot map the memory of "
                    f"rank {peer} ({error}); {_ADVICE}"
                ) from error
        self.buffers = PeerBuffers(layout, rank, memory.words, torch.tensor(addresses, device=device))
        check_sums(self.buffers, nccl, width, dtype)
        self.buffers.set_timeout(_START_TIMEOUT)

    def verifier(self) -> Callable[[], None]:
        """The result waits for the work enqueued so far, and raises a `RankError` if any rank's wait timed out in it.

        A rank that times out marks every rank's buffer before it sends anything else, even through NCCL.
        """
        failure = self.buffers.failure.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def verify() -> None:
            copied.synchronize()
            raise_if_timed_out(int(failure))

        return verify

    def close(self) -> None:
        self._gather(b"")  # until no kernel writes to a peer
        self._memory.unmap_all()
        self._gather(b"")
        self._memory.free()

    def _gather(self, record: bytes) -> list[bytes]:
        padded = (len(record).to_bytes(2) + record).ljust(_RECORD_BYTES)
        rows = self._nccl.all_gather(torch.tensor(list(padded), dtype=torch.uint8, device=self._device)).tolist()
        return [bytes(row[2 : 2 + int.from_bytes(row[:2])]) for row in rows]


def check_sums(buffers: PeerBuffers, nccl: Communicator, width: int, dtype: torch.dtype) -> None:
    """Raises `ConfigError` unless all-reduces, back to back, equal the sums of the terms that NCCL gathers."""
    device, rows = buffers.own.device, buffers.layout.rows
    generator, launcher = torch.Generator(device).manual_seed(buffers.rank), Launcher.for_device(device)
    sizes = [rows, 1, rows, rows, rows]  # every slot is written twice, so a stale read would show
    terms = torch.randn(sum(sizes), width, generator=generator, device=device).to(dtype)
    buffers.set_timeout(_CHECK_TIMEOUT)
    buffers.all_reduce(dataclasses.replace(launcher, compile_only=True), terms[:1])
    expected = ordered_sum(nccl.all_gather(terms)).to(dtype)  # the ranks leave this together, having compiled
    sums = torch.cat([buffers.all_reduce(launcher, part) for part in [part.clone() for part in terms.split(sizes)]])
    if failure := int(buffers.failure):
        problem = f"the writes of rank {failure - 1} did not arrive within {_CHECK_TIMEOUT:g} s"
    elif wrong := int((sums != expected).sum()):
        problem = f"{wrong} of {sums.numel()} sums differ from those through NCCL"
    else:
        return
    raise ConfigError(f"all_reduce='peer' failed its check: {problem}. Peer access is faulty here; {_ADVICE}")
