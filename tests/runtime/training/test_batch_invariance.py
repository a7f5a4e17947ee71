"""`batch_invariant=True` on CPU ranks. tests/gpu/test_batch_invariance.py is its twin."""

import pytest
import torch

from tests.support.faults import PHASES, sabotage, strike
from tests.support.invariance import alone, requests, together
from tests.support.models import VOCABULARY, token_logprobs
from tests.support.variants import write_variant
from tp_runtime import LLM, ConfigError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options


def test_answers_outlast_batches_chunks_prefix_hits_and_a_killed_rank(ray_session, zoo, tmp_path):
    """Three ranks, since two have only one order of summation. The model has a sliding layer and a full one."""
    model = zoo.model("ministral")
    adapters = {"dora": zoo.adapters("ministral")["dora"], "head": write_variant(model, tmp_path, "tokens-and-head")}
    batch = requests([68, 5, 9, 66, 7, 3], ["dora", "dora", "head", None], VOCABULARY, max_tokens=4)
    batch += requests([2, 4], [None], VOCABULARY, max_tokens=4)
    with LLM(model, 3, engine="cpu", batch_invariant=True, max_num_batched_tokens=23, max_model_len=128) as llm:
        for name, folder in adapters.items():
            llm.load_adapter(name, folder)
        expected = alone(llm, batch)
        manager, pid = llm._engine.core_client.cores[0].scheduler.kv_cache_manager, llm.ranks()[1].pid
        hits = manager.num_hit_tokens
        assert together(llm, batch) == expected
        assert manager.num_hit_tokens > hits
        with sabotage(PHASES["decode"], lambda: strike(llm, 1)):
            assert together(llm, batch[::-1]) == expected[::-1]
        assert llm.ranks()[1].pid != pid

        (prompt, _, name), (token_ids, logprobs, *_) = batch[1], expected[1]
        (scores,) = llm.score([prompt + token_ids], name)
    assert scores[-len(logprobs) :] == logprobs  # prefill gives what decode gave
    theirs = token_logprobs(zoo.reference("ministral", name), prompt + token_ids)
    torch.testing.assert_close(torch.tensor(scores), theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", dict(quantization="fp8"), r"quantised weights \(fp8\)"),
        ("llama", dict(kv_cache_dtype="fp8", engine="tensorrt"), "kv_cache_dtype='fp8' or engine='tensorrt'"),
        ("mixtral", {}, "a mixture of experts"),
        ("qwen3_5", {}, "recurrent layers"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(zoo, family, options, cause):
    with pytest.raises(ConfigError, match=f"batch_invariant=True cannot be combined with {cause}"):
        make_executor_config(Checkpoint.open(zoo.model(family)), Options(batch_invariant=True, **options), "cuda")
