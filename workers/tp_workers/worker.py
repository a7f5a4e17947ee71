"""The loop of one rank. Only this loop runs collectives."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from tp_plugins.errors import TpRuntimeError
from tp_plugins.tensors import dtype_of
from tp_workers import backends, distributed
from tp_workers.distributed import Communicator, Group, Store
from tp_workers.distributed.peer import PeerGroup
from tp_workers.protocol import messages
from tp_workers.protocol.adapter_messages import AdapterCommand
from tp_workers.protocol.channel import Endpoint, WorkerChannel
from tp_workers.protocol.collective_messages import CompareCollectives
from tp_workers.protocol.toolkit_messages import ToolkitCommand
from tp_workers.requirements import check_gpu, check_triton
from tp_workers.runner import invariant
from tp_workers.runner.collectives import compare_collectives
from tp_workers.runner.model_runner import ModelRunner
from tp_workers.runner.sampler import SamplerOutput
from tp_workers.runner.toolkit_runner import ToolkitRunner
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files


@dataclass(frozen=True)
class WorkerContext:
    """What a launcher gives a rank."""

    rank: int
    node: str
    device: torch.device
    files: Files = field(default_factory=Files)
    connect: Callable[[Group, int, torch.device, Store], Communicator] = distributed.connect


class Worker:
    def __init__(self, context: WorkerContext, endpoint: Endpoint) -> None:
        self._context = context
        handshake = messages.Handshake(context.node, os.getpid(), str(context.device))
        self._channel = WorkerChannel(endpoint, context.rank, handshake)
        # It waits for the GPU, so that the loop never does.
        self._reporter = ThreadPoolExecutor(1, "reporter", self._set_device)
        self._communicators: list[Communicator] = []
        self._peers: PeerGroup | None = None
        self._toolkit_runner = ToolkitRunner(context.device, context.files, self._connect)
        self._model_runner: ModelRunner

    def serve(self) -> None:
        """Run commands until `Stop`, or until an error, which is reported and raised."""
        sys.setswitchinterval(2e-4)  # the default lets a staging thread hold up the loop for a whole step
        torch.set_grad_enabled(False)
        try:
            if self._context.device.type == "cuda":
                check_gpu(self._context.device)
                self._set_device()
                check_triton()
                torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
            while not isinstance(command := self._channel.receive(), messages.Stop):
                self._dispatch(command)
        except Exception as error:
            self._channel.send(_failure(error))
            raise
        finally:
            self._channel.close()

    def close(self) -> None:
        """Give back the device's memory, in a process that outlives the rank. Every rank calls it after `serve`."""
        on_gpu = self._context.device.type == "cuda"
        self._reporter.shutdown()
        if on_gpu:
            torch.cuda.synchronize()
        if hasattr(self, "_model_runner"):
            self._model_runner.close()
            del self._model_runner
        gc.collect()
        if self._peers:
            self._peers.close()
        while self._communicators:
            self._communicators.pop().close()
        if on_gpu:
            torch._C._cuda_clearCublasWorkspaces()  # each would keep a whole cached segment
            torch.cuda.empty_cache()

    def _dispatch(self, command: messages.Command) -> None:
        match command:
            case messages.Forward():
                self._model_runner.execute_model(command)
            case messages.Sample():
                output = self._model_runner.sample_tokens(command)
                if self._context.rank == 0:
                    self._reporter.submit(self._report, output, self._peers.verifier() if self._peers else None)
            case messages.CopyBlocks():
                self._model_runner.copy_blocks(command.moves)
            case _ if isinstance(command, AdapterCommand):
                self._model_runner.adapters.dispatch(command, self._channel.send)
            case _ if isinstance(command, ToolkitCommand):
                self._channel.send(self._toolkit_runner.dispatch(command))
            case CompareCollectives():
                self._compare_collectives(command)
            case messages.Sleep():
                self._channel.send(self._model_runner.sleep())
            case messages.WakeUp():
                self._channel.send(self._model_runner.wake_up())
            case messages.LoadModel():
                self._load_model(command)
            case messages.InitializeCache():
                self._channel.send(messages.CacheInitialized(self._model_runner.initialize_cache(command)))
                if self._context.device.type == "cuda":
                    from tp_plugins.compilation import report_compilations  # a CPU rank may lack Triton

                    report_compilations(lambda name: self._notify(f"a step waited for the kernel {name} to compile"))

    def _load_model(self, command: messages.LoadModel) -> None:
        backend = backends.load(command.engine)
        if command.prebuilt and (notice := backend.adopt(command.prebuilt)):
            self._notify(notice)
        communicators = {group: self._connect(group) for group in command.shard.groups}
        shard, everyone = command.shard, communicators[tuple(range(len(command.vocabulary)))]
        peers = self._connect_peers(everyone, shard.hidden_size, shard.dtype) if command.peer_timeout else None
        context = Context(self._context.device, self._context.files, communicators, peers.buffers if peers else None)
        runner = invariant.RUNNERS[command.engine] if command.batch_invariant else ModelRunner
        self._model_runner = runner(command, self._context.rank, context, self._progress)
        loaded = self._model_runner.profile_num_blocks(self._notify)
        if peers and command.peer_timeout:
            peers.verifier()()
            peers.buffers.set_timeout(command.peer_timeout)
        self._channel.send(loaded)

    def _compare_collectives(self, command: CompareCollectives) -> None:
        group = tuple(range(command.ranks))
        context = Context(self._context.device, self._context.files, {group: self._connect(group)})
        peers = self._connect_peers(context.communicators[group], command.hidden_size, command.dtype)
        self._channel.send(compare_collectives(command, context, peers))

    def _set_device(self) -> None:
        """Every thread must, or its first CUDA call opens a context on GPU 0."""
        if self._context.device.type == "cuda":
            torch.cuda.set_device(self._context.device)

    def _notify(self, text: str) -> None:
        self._channel.send(messages.LogMessage(f"Rank {self._context.rank}: {text}"))

    def _connect(self, group: Group) -> Communicator:
        context = self._context
        self._communicators.append(context.connect(group, context.rank, context.device, self._channel))
        return self._communicators[-1]

    def _connect_peers(self, nccl: Communicator, width: int, dtype: str) -> PeerGroup:
        self._peers = PeerGroup(nccl, self._context.rank, self._context.device, width, dtype_of(dtype))
        return self._peers

    def _progress(self, loaded: int) -> None:
        self._channel.send(messages.Progress(loaded))

    def _report(self, output: SamplerOutput, verify: Callable[[], None] | None) -> None:
        try:
            if verify:
                verify()
            self._channel.send(output.read())
        except Exception as error:
            self._channel.send(_failure(error))


def _failure(error: Exception) -> messages.Failed:
    if isinstance(error, TpRuntimeError):
        return messages.Failed(type(error).__name__, str(error))
    if isinstance(error, torch.OutOfMemoryError):
        advice = "use more ranks, or lower max_num_batched_tokens, max_loras or gpu_memory_utilization"
        return messages.Failed("ConfigError", f"the model does not fit ({advice}): {error}")
    if type(error).__name__ == "OutOfResources":  # Triton's, which a CPU rank may lack
        advice = "if the dtype is float32, use bfloat16 or float16"
        return messages.Failed("ConfigError", f"a kernel for this model is too large for the GPU ({advice}): {error}")
    return messages.Failed("RankError", "".join(traceback.format_exception(error)))
