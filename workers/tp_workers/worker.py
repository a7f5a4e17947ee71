"""The loop of one rank. Only this loop runs collectives."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from tp_plugins.errors import TpRuntimeError
from tp_plugins.launcher import report_compilations
from tp_workers import backends, distributed
from tp_workers.distributed import Board, Communicator, Group
from tp_workers.protocol import messages
from tp_workers.protocol.adapter_messages import AdapterCommand
from tp_workers.protocol.channel import Endpoint, Link
from tp_workers.protocol.toolkit_messages import ToolkitCommand
from tp_workers.runner.lm_head import Picks
from tp_workers.runner.model_runner import Model
from tp_workers.runner.toolkit_runner import Workbench
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files


@dataclass(frozen=True)
class Seat:
    """What a launcher gives a rank."""

    rank: int
    node: str
    device: torch.device
    files: Files = field(default_factory=Files)
    connect: Callable[[Group, int, torch.device, Board], Communicator] = distributed.connect


class Rank:
    def __init__(self, seat: Seat, endpoint: Endpoint) -> None:
        self._seat = seat
        self._link = Link(endpoint, seat.rank, messages.Hello(seat.node, os.getpid(), str(seat.device)))
        self._reporter = ThreadPoolExecutor(1, "reporter")  # waits for the GPU, so that the loop never does
        self._workbench = Workbench(seat.device, seat.files, self._connect)
        self._model: Model

    def serve(self) -> None:
        """Obey commands until `Stop`, or until an error, which is reported and raised."""
        sys.setswitchinterval(2e-4)  # the default lets a staging thread hold up the loop for a whole step
        torch.set_grad_enabled(False)
        try:
            if self._seat.device.type == "cuda":
                torch.cuda.set_device(self._seat.device)
                torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
            while not isinstance(command := self._link.receive(), messages.Stop):
                self._obey(command)
        except Exception as error:
            self._link.send(_failure(error))
            raise
        finally:
            self._link.close()

    def _obey(self, command: messages.Command) -> None:
        match command:
            case messages.Step():
                picks = self._model.step(command)
                if self._seat.rank == 0:
                    self._reporter.submit(self._report, picks)
            case _ if isinstance(command, AdapterCommand):
                self._model.adapters.obey(command, self._link.send)
            case _ if isinstance(command, ToolkitCommand):
                self._link.send(self._workbench.obey(command))
            case messages.Build():
                engine = backends.load(command.engine)
                if command.prebuilt and (notice := engine.adopt(command.prebuilt)):
                    self._notify(notice)
                connected = {group: self._connect(group) for group in command.shard.groups}
                context = Context(self._seat.device, self._seat.files, connected)
                self._model = Model(command, self._seat.rank, context, self._progress)
                self._link.send(messages.Built(self._model.blocks_that_fit()))
            case messages.Allocate():
                self._link.send(messages.Ready(self._model.allocate(command.blocks)))
                if self._seat.device.type == "cuda":
                    report_compilations(lambda name: self._notify(f"a step waited for the kernel {name} to compile"))

    def _notify(self, text: str) -> None:
        self._link.send(messages.Notice(f"Rank {self._seat.rank}: {text}"))

    def _connect(self, group: Group) -> Communicator:
        return self._seat.connect(group, self._seat.rank, self._seat.device, self._link)

    def _progress(self, loaded: int) -> None:
        self._link.send(messages.Progress(loaded))

    def _report(self, picks: Picks) -> None:
        try:
            self._link.send(picks.read())
        except Exception as error:
            self._link.send(_failure(error))


def _failure(error: Exception) -> messages.Failed:
    if isinstance(error, TpRuntimeError):
        return messages.Failed(type(error).__name__, str(error))
    if isinstance(error, torch.OutOfMemoryError):
        advice = "use more ranks, or lower max_num_batched_tokens, max_loras or gpu_memory_utilization"
        return messages.Failed("ConfigError", f"the model does not fit ({advice}): {error}")
    return messages.Failed("RankError", "".join(traceback.format_exception(error)))
