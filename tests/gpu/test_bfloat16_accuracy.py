"""The GPU engines in bfloat16 may be at most twice as far from float32 PEFT as bfloat16 PEFT is."""

import dataclasses
import itertools
import json
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.models import ADAPTERS, ALL, SMOL, random_prompts, reference, token_logprobs, write_adapter
from tp_runtime import LLM, SamplingParams
from tp_runtime.benchmarking.adapters import write_random_adapter

pytestmark = pytest.mark.gpu
ENGINES = ["cuda", "tensorrt"]
SHAPE_8B = Path(__file__).parents[2] / "benchmarks/shapes/8b"
TEXT = (
    "The lighthouse stood on a rock a mile from the shore. Every evening its keeper climbed the stairs, trimmed the "
    "wick and wrote the weather in a book. In winter the boat came once a month, bringing oil, flour and letters. "
)


def assert_as_accurate_as_peft(ours, exact, rounded):
    ours, exact, rounded = (torch.cat(parts) for parts in (ours, exact, rounded))
    our_error, their_error = ((values - exact).square().mean().sqrt().item() for values in (ours, rounded))
    print(f"root mean square error of {len(ours)} log-probabilities: ours {our_error:.4f}, PEFT {their_error:.4f}")
    assert our_error <= 2 * their_error


def start(model, ranks, engine, **options):
    """One GPU a rank where there are enough."""
    shared = torch.cuda.device_count() < ranks
    return LLM(
        model, ranks, engine=engine, dtype="bfloat16", share_gpus=shared, num_gpu_blocks_override=1024, **options
    )


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """Each adapter's folder, and PEFT's model with it in float32 and bfloat16."""
    folders = {None: None} | {
        name: write_adapter(SMOL, tmp_path_factory.mktemp(name), strength=0.02, **config)
        for name, config in ADAPTERS.items()
    }
    return {
        name: (folder, *(reference(SMOL, folder, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16)))
        for name, folder in folders.items()
    }


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [
        ("cuda", 1),
        ("tensorrt", 1),
        *(pytest.param(*case, marks=pytest.mark.nccl) for case in [("cuda", 2), ("cuda", 4), ("tensorrt", 2)]),
    ],
)
def test_smollm2_with_mixed_adapters(ray_session, smol, engine, ranks):
    text = transformers.AutoTokenizer.from_pretrained(SMOL).encode(TEXT * 4)
    prompts, names = [text[index : index + 23 + 19 * index] for index in range(8)], list(smol) * 2
    with start(SMOL, ranks, engine, max_num_seqs=8, max_num_batched_tokens=384, max_lora_rank=32) as llm:
        assert [(rank.engine, rank.device[:4]) for rank in llm.ranks()] == [(engine, "cuda")] * ranks
        for name in filter(None, smol):
            llm.load_adapter(name, smol[name][0])
        params = SamplingParams(max_tokens=32 if ranks == 1 else 3, temperature=0, ignore_eos=True, prompt_logprobs=0)
        answers = llm.generate(prompts, params, names)
    for name, (_, exact, rounded) in smol.items():
        theirs = [answer for answer, used in zip(answers, names, strict=True) if used == name]
        sequences = [answer.prompt_token_ids + answer.token_ids for answer in theirs]
        assert_as_accurate_as_peft(
            [torch.tensor(answer.prompt_logprobs + answer.logprobs) for answer in theirs],
            *([token_logprobs(model, tokens) for tokens in sequences] for model in (exact, rounded)),
        )


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    settings = json.loads((SHAPE_8B / "config.json").read_text()) | {"num_hidden_layers": 2}
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**settings), dtype=torch.bfloat16
        )
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("engine", ENGINES)
def test_the_benchmarks_graphs_at_the_8b_shape_with_32_adapters(ray_session, two_layers, tmp_path, engine):
    names, params = [f"a{index}" for index in range(32)], SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
    runs = []
    with start(two_layers, 1, engine) as llm:
        for index, name in enumerate(names):
            targets = llm._engine.executor_config.ranks[0].shard.targets
            write_random_adapter(tmp_path / name, targets, index, 16, dora=index % 2 == 0, modules=ALL)
            llm.load_adapter(name, tmp_path / name)
        llm.generate(random_prompts([2] * 32), SamplingParams(max_tokens=1), names)  # so that all start together
        for count in (1, 64, 256):
            used = [names[index % 32] for index in range(count)]
            answers = llm.generate(random_prompts([128] * count, count, 128000), params, used)
            runs.append(list(zip(used, answers, strict=True))[:: max(1, count // 8 + 1)])
        for length in (570, 800):  # GatedGemm in a CUDA graph, and in the largest one
            answers = llm.generate(random_prompts([length] * 3, length, 128000), params, names[:3])
            runs.append(list(zip(names[:3], answers, strict=True)))
        for rank in (24, 40, 136):  # each takes other kernels, in a short step and then in a long one
            write_random_adapter(tmp_path / f"r{rank}", targets, rank, rank, dora=True, modules=ALL)
            llm.load_adapter(f"r{rank}", tmp_path / f"r{rank}")
        for used, length in itertools.product(
            (["r24", names[0]], ["r24", "r40"], ["r40", "r136", names[0]]), (128, 1300)
        ):
            answers = llm.generate(random_prompts([length] * len(used), len(runs) + 1000, 128000), params, used)
            runs.append(list(zip(used, answers, strict=True)))
        # Chunks of this prompt take cuDNN, and its samples decode as a cascade.
        (answer,) = llm.generate(random_prompts([3700], 2, 128000), dataclasses.replace(params, n=2), "r24")
        runs.append([("r24", sample) for sample in answer.outputs])
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = reference(two_layers, tmp_path / names[0], dtype, "cuda")
        for name in {name for run in runs for name, _ in run}:
            model.load_adapter(tmp_path / name, name)
        model.eval()
        for number, run in enumerate(runs):
            for name, answer in run:
                model.set_adapter(name)
                generated = token_logprobs(model, answer.prompt_token_ids + answer.token_ids)[-params.max_tokens :]
                results.setdefault((number, dtype), []).append(generated)
    for number, run in enumerate(runs):
        ours = [torch.tensor(answer.logprobs) for _, answer in run]
        assert_as_accurate_as_peft(ours, results[number, torch.float32], results[number, torch.bfloat16])
