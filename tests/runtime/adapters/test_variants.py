"""Every variant in one batch, against PEFT."""

import dataclasses

import msgspec
import pytest
import torch

from tests.support.models import all_logprobs, token_logprobs
from tests.support.variants import VARIANTS, variant_prompt, variant_reference, write_variant
from tp_runtime import LLM, SamplingParams
from tp_runtime.loader.executor_config import make_executor_config

ROOMY = dict(max_loras=len(VARIANTS), adapter_gpu_bytes=1 << 26, max_model_len=128, max_num_seqs=64)


TIED = [
    "embedding", "head-dora", "ends-tied", "ends-tied-dora", "ends-moved-dora", "embedding-moved", "ends-added",
    "saved-added", "tokens", "tokens-and-head", "saved-embedding", "saved-head", "saved-tied", "resized", "tokens-each",
    "tokens-added", "tokens-added-alone",
]  # fmt: skip


def _run(model, folder, names, ranks, length, generated=5, **options):
    """The adapters' folders, and the answers to one batch that has them all and the base model."""
    folders = {name: write_variant(model, folder / name, name) for name in names}
    params = SamplingParams(max_tokens=generated, temperature=0, ignore_eos=True, prompt_logprobs=0)
    with LLM(model, ranks, **ROOMY, **options) as llm:
        for name, path in folders.items():
            llm.load_adapter(name, path, pin=True)  # so that none arrives after the others have finished
        names = [None, *names]
        return folders, dict(
            zip(names, llm.generate([variant_prompt(name, length) for name in names], params, names), strict=True)
        )


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        ("llama", 2, list(VARIANTS)),
        ("llama-tied", 2, TIED),
        (
            "qwen3",
            3,
            ["patterns-dora", "saved-norms", "saved-added-dora", "ends-added-dora", "tokens-added", "lora-bias"],
        ),
    ],
    ids=["untied", "tied", "three-ranks"],
)
def test_float32_is_within_a_thousandth_of_peft(ray_session, zoo, tmp_path, family, ranks, names):
    _check_float32(zoo, family, tmp_path, names, ranks)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU here")
def test_the_interpreted_kernels_are_within_a_thousandth_of_peft(ray_session, zoo, tmp_path, monkeypatch):
    """The interpreter takes seconds for each request, so these few have the rare features between them."""

    def with_kernels(*arguments):
        executor_config = make_executor_config(*arguments)
        builds = tuple(msgspec.structs.replace(build, engine="cuda") for build in executor_config.ranks)
        return dataclasses.replace(executor_config, ranks=builds)

    # The public options refuse this without a GPU.
    monkeypatch.setattr("tp_runtime.frontend.llm_engine.make_executor_config", with_kernels)
    names = ["patterns-dora", "ends-added-dora", "saved-added", "tokens-and-head", "lora-bias-and-all"]
    _check_float32(zoo, "llama", tmp_path, names, ranks=2, generated=2)


def _check_float32(zoo, family, folder, names, ranks, generated=5):
    model, wrong = zoo.model(family), {}
    folders, answers = _run(model, folder, names, ranks, 22, generated, engine="cpu")
    for name, answer in answers.items():
        theirs = variant_reference(model, folders[name], name) if name else zoo.reference(family)
        tokens = answer.prompt_token_ids + answer.token_ids
        table = all_logprobs(theirs, tokens)
        error = (
            torch.tensor(answer.prompt_logprobs + answer.logprobs) - table[range(len(tokens) - 1), tokens[1:]]
        ).abs()
        if not error.max() < 1e-3 or answer.token_ids != table[-generated - 1 : -1].argmax(1).tolist():
            wrong[name] = error.max().item()
        if name:
            base = token_logprobs(zoo.reference(family), tokens[:14])
            assert (torch.tensor(answer.prompt_logprobs[:13]) - base).abs().max() > 1e-2, f"{name} changes nothing"
    assert not wrong


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "llama-tied"])
def test_bfloat16_errs_at_most_twice_as_much_as_peft(ray_session, zoo, tmp_path, family):
    model, wrong = zoo.model(family), {}
    names = list(VARIANTS) if family == "llama" else TIED
    folders, answers = _run(model, tmp_path, names, 1, 120, dtype="bfloat16", max_num_batched_tokens=256)
    for name in names:
        answer = answers[name]
        tokens = answer.prompt_token_ids + answer.token_ids
        exact, rounded = (
            token_logprobs(variant_reference(model, folders[name], name, dtype), tokens)
            for dtype in (torch.float32, torch.bfloat16)
        )
        ours = torch.tensor(answer.prompt_logprobs + answer.logprobs)
        ratio = ((ours - exact).norm() / (rounded - exact).norm()).item()
        print(f"{family} {name}: {ratio:.2f} times PEFT's error")
        if not ratio <= 2:
            wrong[name] = ratio
    assert not wrong
