"""One set of ranks, and the scheduler's state that lasts only as long as they do."""

from __future__ import annotations

from collections.abc import Callable

from tp_plugins.errors import RankError
from tp_runtime.core.adapter_manager import AdapterManager, Budget
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.core.request import EngineCoreOutput
from tp_runtime.core.scheduler import Scheduler
from tp_runtime.core.speculator import DraftPolicy, Speculator
from tp_runtime.core.stats import EngineCoreStats
from tp_runtime.core.step_sender import StepSender
from tp_runtime.core.watchdog import POLL_INTERVAL, Watchdog
from tp_runtime.executor import Executor
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.options import Options
from tp_workers.protocol.adapter_messages import Staged
from tp_workers.protocol.messages import Sleep, WakeUp
from tp_workers.protocol.sampling_messages import ModelRunnerOutput

_MIN_DELAY = 0.001  # seconds; a poll cannot wait for less


class RankGroup:
    """`executor` has started. `emit` is given each request's outputs, in order."""

    def __init__(
        self, executor: Executor, config: ExecutorConfig, options: Options, emit: Callable[[EngineCoreOutput], None]
    ) -> None:
        self.executor, self.watchdog = executor, Watchdog()
        self._sender = StepSender(executor.send, lambda request, error: self.scheduler.finish_request(request, error))
        send, pool = self._sender.send, executor.pool
        kv_cache_manager = KVCacheManager(pool.num_kv_blocks, options.enable_prefix_caching, send, config.limits)
        adapter_manager = AdapterManager(Budget.of(config, options, pool), kv_cache_manager, len(config.ranks), send)
        self.scheduler: Scheduler = Scheduler(
            config.limits, kv_cache_manager, adapter_manager, emit, config.max_num_seqs,
            self._make_speculator(config, options),
        )  # fmt: skip
        self.has_sampled = False
        self._timeout, self._step_timeout = POLL_INTERVAL, options.step_timeout

    def send_steps(self) -> None:
        """With two steps in flight, the ranks run one while the other is prepared."""
        self._sender.flush()
        while (delay := self.scheduler.delay()) < _MIN_DELAY and (scheduler_output := self.scheduler.schedule()):
            self._sender.send_step(scheduler_output, self.scheduler.in_flight[-1])
        self._timeout = min(delay, POLL_INTERVAL) if delay >= _MIN_DELAY else POLL_INTERVAL

    def receive(self, step_timeout: float) -> None:
        """Wait for replies, the wakeup or the next step's time. Ranks that have failed, or that hang, are raised."""
        expected_reply, got_reply = self.scheduler.expects_reply, False
        for _, reply in self.executor.receive(self._timeout):
            got_reply = True
            if isinstance(reply, ModelRunnerOutput):
                self.scheduler.update_from_output(reply)
                self.has_sampled |= bool(reply.sampled_token_ids)
            elif isinstance(reply, Staged):
                self.scheduler.update_from_staged(reply)
        self.watchdog.update(expected_reply, got_reply, self.executor.last_heard_from_all)
        self._check_watchdog(step_timeout)

    def sleep(self, check: Callable[[], None]) -> None:
        """For ranks with no request and nothing in flight. Adapters go to the tiers below, pinned ones too."""
        self.scheduler.adapter_manager.evict_all()
        self.scheduler.kv_cache_manager.reset_prefix_cache()
        self._change_memory(Sleep(), check)

    def wake_up(self, check: Callable[[], None]) -> str:
        """All ranks wake up, or none does, and the result says why."""
        if shortage := self._change_memory(WakeUp(), check):
            self._change_memory(Sleep(), check)
        return shortage

    def stats(self, healthy: bool, num_unfinished_requests: int, num_restarts: int) -> EngineCoreStats:
        scheduler = self.scheduler
        kv_cache, adapters, running = scheduler.kv_cache_manager, scheduler.adapter_manager, len(scheduler.running)
        return EngineCoreStats(
            healthy=healthy,
            num_waiting_requests=max(num_unfinished_requests - running, 0),
            num_running_requests=running,
            kv_cache_usage=kv_cache.usage,
            num_restarts=num_restarts,
            num_preemptions=scheduler.num_preemptions,
            num_prefix_cache_hit_tokens=kv_cache.num_hit_tokens,
            num_adapter_hits=adapters.hits,
            num_adapter_loads=adapters.loads,
            num_adapter_evictions=adapters.evictions,
            num_adapter_waits=adapters.waits,
            num_draft_tokens=scheduler.speculator.num_draft_tokens if scheduler.speculator else 0,
            num_accepted_tokens=scheduler.speculator.num_accepted_tokens if scheduler.speculator else 0,
        )

    def _make_speculator(self, config: ExecutorConfig, options: Options) -> Speculator | None:
        if not options.speculative_config:
            return None
        rank = config.ranks[0]
        policy = DraftPolicy(
            max_tokens=options.speculative_config.num_speculative_tokens,
            has_experts=any(target.experts for target in rank.shard.targets),
            vocab_size=rank.vocabulary[-1].stop,
        )
        return Speculator(policy, config.limits, self._sender.forced_token_ids)

    def _change_memory(self, command: Sleep | WakeUp, check: Callable[[], None]) -> str:
        """The first sleep may take longer than any step, so only the heartbeats count."""

        def check_heartbeats() -> None:
            check()
            self.watchdog.update(False, False, self.executor.last_heard_from_all)
            self._check_watchdog(self._step_timeout)

        return self.executor.change_memory(command, check_heartbeats)

    def _check_watchdog(self, step_timeout: float) -> None:
        if self.watchdog.has_expired(step_timeout):
            raise RankError(f"{self.executor.unresponsive()} hung: no reply within step_timeout={step_timeout:g} s")
