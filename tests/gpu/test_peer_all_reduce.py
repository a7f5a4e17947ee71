"""`all_reduce="peer"` between real ranks, which share a card if there are too few."""

import json
import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec
import pytest
import torch
from typer.testing import CliRunner

from tests.support.faults import PHASES, sabotage, strike
from tests.support.invariance import alone, requests, together
from tests.support.models import VOCABULARY, random_prompts, token_logprobs
from tests.support.variants import variant_prompt, variant_reference, write_variant
from tp_runtime import LLM, SamplingParams
from tp_runtime.cli import app
from tp_runtime.loader import executor_config

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]
GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, prompt_logprobs=0)
# The largest step has more tokens than peer memory takes.
OPTIONS = dict(
    engine="cuda", dtype="bfloat16", max_lora_rank=16, max_num_seqs=4, max_num_batched_tokens=160,
    num_gpu_blocks_override=64, enable_prefix_caching=False,
)  # fmt: skip


def start(model, ranks, all_reduce="peer", **options):
    return LLM(model, ranks, all_reduce=all_reduce, share_gpus=torch.cuda.device_count() < ranks, **OPTIONS | options)


@pytest.mark.parametrize("ranks", [2, 4])
def test_in_a_graph_it_gives_nccls_results_within_rounding(ray_session, ranks):
    shared = torch.cuda.device_count() < ranks
    command = ["bench", "--collectives", "-tp", str(ranks), *["--share-gpus"] * shared]
    *lines, advice = CliRunner().invoke(app, command, catch_exceptions=False).stdout.splitlines()
    print(*lines, advice, sep="\n")
    sizes = [json.loads(line) for line in lines]
    assert [size["tokens"] for size in sizes][:5] == [1, 4, 16, 32, 64]
    assert all(size["same_on_all_ranks"] and size["error"] <= torch.finfo(torch.bfloat16).eps for size in sizes)
    assert ("mean nothing" in advice) == shared


@pytest.mark.parametrize(
    "options", [{}, dict(quantization="fp8"), dict(engine="tensorrt")], ids=["bf16", "fp8", "tensorrt"]
)
def test_two_ranks_give_nccls_bits_before_and_after_sleep(ray_session, zoo, caplog, options):
    """Two terms have only one sum."""

    def answers(kind):
        with start(model, 2, kind, **options) as llm:
            llm.load_adapter("dora", adapter)
            found = [together(llm, [(prompt, GREEDY, "dora")]) for prompt in random_prompts([9, 150])]
            if kind == "peer":
                llm.sleep()
                llm.wake_up()
                assert together(llm, [(random_prompts([9])[0], GREEDY, "dora")]) == found[0]
            return found

    model, adapter = zoo.model("llama"), zoo.adapters("llama")["partial"]
    with ThreadPoolExecutor(1 if torch.cuda.device_count() in (2, 3) else 2) as pool, caplog.at_level(logging.WARNING):
        ours, theirs = pool.map(answers, ["peer", "nccl"])
    assert ours == theirs
    assert [message for message in caplog.messages if "compile" in message or "Replacing" in message] == []


@pytest.mark.parametrize(
    ("family", "ranks", "variant"),
    [("llama", 4, "saved-every-norm"), ("qwen3_moe", 3, "each-expert-dora"), ("olmo3", 3, "rslora-dora")],
)
def test_uneven_ranks_have_at_most_twice_the_error_of_peft(ray_session, zoo, tmp_path, family, ranks, variant):
    model, prompts = zoo.model(family), [variant_prompt(variant, length) for length in (100, 150)]
    folder = write_variant(model, tmp_path / variant, variant)
    with start(model, ranks) as llm:
        llm.load_adapter(variant, folder)
        answers = [llm.generate(prompt, GREEDY, variant)[0] for prompt in prompts]
    exact, rounded = (
        torch.cat([token_logprobs(reference, one.prompt_token_ids + one.token_ids) for one in answers])
        for reference in (variant_reference(model, folder, variant, dtype) for dtype in (torch.float32, torch.bfloat16))
    )
    found = torch.tensor([value for one in answers for value in one.prompt_logprobs + one.logprobs])
    ours, theirs = ((values - exact).square().mean().sqrt().item() for values in (found, rounded))
    print(f"{family} on {ranks} ranks: root mean square error {ours:.4f}, PEFT's {theirs:.4f}")
    assert ours <= 2 * theirs


def test_with_batch_invariance_a_request_equals_its_run_alone(ray_session, zoo):
    """Alone, each prompt goes over peer memory. Together they go through NCCL."""
    with start(zoo.model("llama"), 3, batch_invariant=True) as llm:
        llm.load_adapter("lora", zoo.adapters("llama")["lora"])
        batch = requests([70, 50, 30], ["lora", None], VOCABULARY, max_tokens=3)
        assert together(llm, batch) == alone(llm, batch)


def test_generation_goes_on_after_a_rank_is_killed(ray_session, zoo):
    with start(zoo.model("llama"), 2) as llm:
        prompts, pid = random_prompts([5, 20]), llm.ranks()[1].pid
        expected = [answer.token_ids for answer in llm.generate(prompts, GREEDY)]
        with sabotage(PHASES["decode"], lambda: strike(llm, 1)):
            assert [answer.token_ids for answer in llm.generate(prompts, GREEDY)] == expected
        assert llm.ranks()[1].pid != pid


def test_a_step_whose_wait_timed_out_fails_though_the_late_rank_comes_back(ray_session, zoo, caplog):
    """The kernels' timeout is made shorter than the driver's, so the ranks finish the step, with wrong sums."""

    def impatient(**fields):
        return msgspec.structs.replace(load_model(**fields), peer_timeout=3.0)

    load_model, prompt = executor_config.LoadModel, random_prompts([20])[0]
    with mock.patch.object(executor_config, "LoadModel", impatient):
        llm = start(zoo.model("llama"), 2)
    with llm, caplog.at_level(logging.WARNING):
        (expected,) = llm.generate(prompt, GREEDY)
        llm.generate(random_prompts([20], seed=1)[0], GREEDY)  # which leaves other terms in the slots
        strike(llm, 1, signal.SIGSTOP)
        threading.Timer(6, strike, (llm, 1, signal.SIGCONT)).start()
        (found,) = llm.generate(prompt, GREEDY)
    assert "timed out waiting for rank 1" in caplog.text
    assert (found.token_ids, found.prompt_logprobs) == (expected.token_ids, expected.prompt_logprobs)
