"""A scheduler that is stepped by hand, with no ranks."""

import itertools
from collections import defaultdict

from tp_plugins.metadata import Limits
from tp_runtime import SamplingParams
from tp_runtime.adapters.version import AdapterVersion, Description, File
from tp_runtime.core.adapter_manager import AdapterManager, Budget
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.core.request import Request
from tp_runtime.core.scheduler import Scheduler
from tp_runtime.core.speculator import DraftPolicy, Speculator
from tp_workers.protocol.adapter_messages import Stage, Staged
from tp_workers.protocol.sampling_messages import ModelRunnerOutput

NUMBERS = itertools.count(1)


def adapter(size=10, name="tenant", pinned=False):
    description = Description(b"", "lora", 8, (), size, 301)
    return AdapterVersion(next(NUMBERS), name, description, File("path", size), None, pinned=pinned)


class Bench:
    """Stands where the engine core and two ranks would."""

    def __init__(
        self, blocks=64, max_tokens=512, max_seqs=256, max_loras=32, gpu_bytes=1 << 20, host_bytes=1 << 20,
        enable_prefix_caching=True, shared_blocks=0, cache_groups=(), max_draft_tokens=0,
    ):  # fmt: skip
        """Adapters take a block for each 10 bytes: of the KV cache's last `shared_blocks`, or else of their own."""
        self.sent, self._answered, self.tokens_run, self.outputs = [], 0, 0, defaultdict(list)
        self.limits = limits = Limits(max_tokens, max_seqs + (64 if max_draft_tokens else 0), cache_groups=cache_groups)
        policy = DraftPolicy(max_draft_tokens, has_experts=False, vocab_size=1000)
        speculator = Speculator(policy, limits, lambda request: []) if max_draft_tokens else None
        kv_cache_manager = KVCacheManager(blocks, enable_prefix_caching, self.sent.append, limits)
        adapter_blocks = range(blocks - shared_blocks, blocks if shared_blocks else blocks + 1000)
        self.scheduler = Scheduler(
            limits,
            kv_cache_manager,
            AdapterManager(
                Budget(max_loras, gpu_bytes, host_bytes, adapter_blocks, 10), kv_cache_manager, 2, self.sent.append
            ),
            lambda output: self.outputs[output.request].append(output),
            max_seqs,
            speculator,
        )
        self.tier = self.scheduler.adapter_manager.tier

    def add(
        self, version=None, prompt=(1,), tokens=1, stop_token_ids=(), tenant=None, offline=True, call=None, **params
    ):
        request = Request(
            list(prompt), SamplingParams(**params), version, len(prompt) + tokens, frozenset(stop_token_ids)
        )
        request.tenant, request.offline, request.call = tenant, offline, call
        self.scheduler.add_request(request)
        return request

    def reply(self, *token_ids):
        self.scheduler.update_from_output(ModelRunnerOutput(list(token_ids), [0.0] * len(token_ids)))

    def sampled(self, request):
        return [output.token_id for output in self.outputs[request] if output.token_id is not None]

    def stage(self, errors=("", "")):
        """Each rank answers the `Stage` commands that it has not yet answered."""
        while self._answered < len(self.sent):
            command, self._answered = self.sent[self._answered], self._answered + 1
            for error in errors if isinstance(command, Stage) else ():
                self.scheduler.update_from_staged(Staged(command.version, error))

    def step(self, errors=("", ""), staging=True):
        if step := self.scheduler.schedule():
            self.tokens_run += len(step.forward.sequences.tokens)
            self.reply(*[7] * len(step.forward.logits_indices))
        if staging:
            self.stage(errors)

    def run(self, *arguments, **keywords):
        """The number of tokens that a request has to compute."""
        before, request = self.tokens_run, self.add(*arguments, **keywords)
        for _ in range(100):
            self.step()
            if request.is_finished:
                return self.tokens_run - before
        raise AssertionError("the request never ended")
