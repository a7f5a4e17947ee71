"""The run that every family must come through, on CPU ranks and on the GPU."""

import torch

from tests.support.faults import PHASES, sabotage, strike
from tests.support.models import all_logprobs, load, random_prompts
from tests.support.variants import variant_prompt, variant_reference, write_variant
from tp_plugins.batch import BLOCK_SIZE
from tp_runtime import LLM, SamplingParams

# LoRA and DoRA on every linear module, and between the others on the embedding, the head, norms and biases.
ADAPTERS = ("rslora", "rslora-dora", "ends-no-copies-dora", "saved-every-norm", "tokens-and-head", "lora-bias-and-all")
# On fused experts, PEFT has neither DoRA nor lora_bias.
MOE_ADAPTERS = ("all-linear-7", "each-expert-dora", *ADAPTERS[2:5], "parameters")
_LENGTHS = [130, 60, 150, 9, 63, 64, 100, 1]
_MAX_MODEL_LEN, _CHUNK, _GENERATED = 192, 50, 8


class Conformance:
    """The prompts are longer than any tiny model's window, and than a step."""

    def __init__(self, model, folder, adapters=ADAPTERS):
        self._model, self._dora = model, adapters[1]
        self._adapters = {name: write_variant(model, folder / name, name) for name in adapters}
        self._answers = []

    def run(self, ranks, kill=True, served=None, **options):
        """Through chunked prefill, pre-emption, a killed rank and a prefix hit. `served` is the model quantised."""
        options |= dict(max_model_len=_MAX_MODEL_LEN, max_num_batched_tokens=_CHUNK, max_num_seqs=8, max_lora_rank=16)
        scored = SamplingParams(max_tokens=_GENERATED, temperature=0, ignore_eos=True, prompt_logprobs=0)
        names = [None, *self._adapters, self._dora]
        prompts = [variant_prompt(name, max(length, 8))[-length:] for name, length in zip(names, _LENGTHS, strict=True)]
        with LLM(served or self._model, ranks, num_gpu_blocks_override=_MAX_MODEL_LEN // BLOCK_SIZE, **options) as llm:
            for name, folder in self._adapters.items():
                llm.load_adapter(name, folder, pin=True)
            core = llm._engine.core_client.cores[0]
            self._generate(llm, prompts, scored, names)
            assert core.scheduler.num_preemptions > 0

            plain, pid = SamplingParams(max_tokens=_GENERATED, temperature=0, ignore_eos=True), llm.ranks()[-1].pid
            if kill:
                with sabotage(PHASES["decode"], lambda: strike(llm, ranks - 1)):
                    self._generate(llm, random_prompts([45, 5], seed=1), plain, [self._dora, None])
                assert llm.ranks()[-1].pid != pid

            hits, (prefix, first, second) = (
                core.scheduler.kv_cache_manager.num_hit_tokens,
                random_prompts([64, 5, 9], 2),
            )
            for ending in (first, second):
                self._generate(llm, [prefix + ending], plain, [self._dora])
            assert core.scheduler.kv_cache_manager.num_hit_tokens - hits == 64

    def ours(self, name):
        """The log-probabilities that the run gave under an adapter."""
        return torch.tensor([value for answer in self._of(name) for value in _logprobs(answer)])

    def theirs(self, name, dtype=torch.float32, adapted=True):
        """PEFT's for the same tokens, and how far each generated token lies below PEFT's most likely."""
        folder, chosen, shortfall = adapted and self._adapters.get(name), [], []
        model = variant_reference(self._model, folder, name, dtype) if folder else load(self._model, dtype)
        for answer in self._of(name):
            tokens = answer.prompt_token_ids + answer.token_ids
            table = all_logprobs(model, tokens)[:-1]
            values = table[range(len(table)), tokens[1:]]
            chosen.append(values[-len(_logprobs(answer)) :])
            shortfall.append((table.amax(1) - values)[-_GENERATED:])
        return torch.cat(chosen), torch.cat(shortfall)

    def _of(self, name):
        return [answer for used, answer in self._answers if used == name]

    def _generate(self, llm, prompts, params, names):
        self._answers += zip(names, llm.generate(prompts, params, names), strict=True)


def _logprobs(answer):
    return (answer.prompt_logprobs or []) + answer.logprobs
