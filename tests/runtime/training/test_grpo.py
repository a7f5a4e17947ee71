"""TRL's GRPOTrainer, generating through `make_rollout_func`."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tests.support.models import ALL, load, token_logprobs
from tp_runtime import ConfigError, RequestError, make_rollout_func

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
CHATS = [[{"role": "user", "content": text}] for text in ("Hi", "Good morning")]


def letters(completion_ids, **_):
    return [sum(64 <= token < 90 for token in ids) + 0.01 * ids[0] for ids in completion_ids]


def make_trainer(zoo, folder, rollout_func, prompts=CHATS, peft=True, **settings):
    config = GRPOConfig(
        str(folder), max_steps=3, learning_rate=0.02, per_device_train_batch_size=8, num_generations=4, use_cpu=True,
        bf16=False, max_completion_length=6, report_to="none", save_strategy="no", disable_tqdm=True, **settings,
    )  # fmt: skip
    tokenizer = AutoTokenizer.from_pretrained(zoo.model("llama"), pad_token="</s>")
    return GRPOTrainer(
        load(zoo.model("llama")), letters, config, Dataset.from_dict({"prompt": prompts}), processing_class=tokenizer,
        peft_config=LoraConfig(r=4, use_dora=True, target_modules=ALL) if peft else None, rollout_func=rollout_func,
    )  # fmt: skip


def test_each_rollout_is_on_policy(rollout_llm, zoo, tmp_path):
    rollout_func, changes = make_rollout_func(rollout_llm, sleep=True), []

    @torch.no_grad()
    def checked(prompts, trainer):
        assert rollout_llm.is_sleeping()
        rollout = rollout_func(prompts, trainer)
        assert rollout["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        assert len(set(map(tuple, rollout["completion_ids"]))) == 8
        for prompt, answer, ours in zip(*rollout.values(), strict=True):
            ids = torch.tensor([prompt + answer])
            logits = trainer.model(ids).logits[0, len(prompt) - 1 : -1] / 0.7
            torch.testing.assert_close(
                torch.tensor(ours), logits.log_softmax(1)[range(len(answer)), answer], atol=1e-3, rtol=0
            )
        base = token_logprobs(zoo.reference("llama"), prompt)
        changes.append((token_logprobs(trainer.model, prompt) - base).abs().max())
        return rollout

    make_trainer(zoo, tmp_path, checked, temperature=0.7).train()
    assert changes[0] < 1e-4 and changes[-1] > 0.1
    (info,) = rollout_llm.adapters()
    assert (info.name, info.kind, info.pinned) == ("policy", "dora", True) and rollout_llm.is_sleeping()


def test_text_prompts_with_a_regex(rollout_llm, zoo, tmp_path):
    rollout_func = make_rollout_func(rollout_llm, "digits")
    trainer = make_trainer(zoo, tmp_path, rollout_func, ["a", "b"], vllm_structured_outputs_regex="[0-9]{3}")
    rollout = rollout_func(["a", "bc"], trainer)
    assert rollout["prompt_ids"] == trainer._tokenize_prompts(["a", "bc"])[0]
    for text in trainer.processing_class.batch_decode(rollout["completion_ids"]):
        assert re.fullmatch("[0-9]{3}</s>", text)

    with pytest.raises(RequestError, match="'image'"):
        rollout_func([[{"role": "user", "content": [{"type": "image"}]}]], trainer)
    trainer.args.generation_kwargs = {"num_beams": 2}
    with pytest.raises(ConfigError, match="generation_kwargs has num_beams"):
        rollout_func(["a"], trainer)
    trainer.tools = [letters]
    with pytest.raises(ConfigError, match="neither tools"):
        rollout_func(["a"], trainer)


def test_raw_logprobs_and_full_fine_tuning_are_refused(tiny_llm, rollout_llm, zoo, tmp_path):
    with pytest.raises(ConfigError, match="logprobs_mode='processed_logprobs'"):
        make_rollout_func(tiny_llm)
    with pytest.raises(ConfigError, match="pass peft_config"):
        make_trainer(zoo, tmp_path, make_rollout_func(rollout_llm), peft=False).train()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would take half of the GPU")
def test_the_example_trains_plots_and_saves(ray_session, rollout_llm, zoo, tmp_path, capsys):
    example = runpy.run_path(Path(__file__).parents[3] / "examples/grpo.py")
    example["train"](str(tmp_path), str(zoo.model("llama")), max_steps=2)
    assert re.findall(r"^step +(\d)  \d\.\d\d", capsys.readouterr().out, re.MULTILINE) == ["1", "2"]
    rollout_llm.load_adapter("saved", tmp_path)
    assert rollout_llm.adapters()[0].kind == "dora"
