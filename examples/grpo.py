"""Trains a DoRA adapter with TRL's GRPO until SmolLM2 gives short, correct sums, and plots the reward.

    python examples/grpo.py OUTPUT_FOLDER

It needs `trl` and `peft`, and takes a few minutes on a CPU. On a GPU, the trainer and the ranks take turns.
"""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer to the hub; this is read on import

import re
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tp_runtime import LLM, make_rollout_func

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET, WINDOW = 0.8, 3  # training stops at this mean reward over so many steps


def sums() -> Dataset:
    def row(a: int, b: int) -> dict:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
        return {"prompt": messages, "total": a + b}

    return Dataset.from_list([row(a, b) for a in range(1, 6) for b in range(1, 5)])


def correct(completions: list, total: list[int], **_: object) -> list[float]:
    """1 for an answer that ends with the sum."""
    ends = (re.search(r"(\d+)\.?$", messages[0]["content"].strip()) for messages in completions)
    return [float(bool(end) and int(end[1]) == expected) for end, expected in zip(ends, total, strict=True)]


class Plot(TrainerCallback):
    """Draws a bar for each step's reward, and stops at the target."""

    def __init__(self) -> None:
        self.rewards: list[float] = []

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            self.rewards.append(logs["reward"])
            print(f"step {state.global_step:2}  {logs['reward']:.2f}  {'#' * round(40 * logs['reward'])}", flush=True)
            control.should_training_stop |= sum(self.rewards[-WINDOW:]) >= TARGET * WINDOW


def train(output: str, model: str = MODEL, max_steps: int = 20) -> None:
    on_gpu = torch.cuda.is_available()
    options = dict(logprobs_mode="processed_logprobs", max_model_len=128, max_lora_rank=16, progress=False)
    with LLM(model, gpu_memory_utilization=0.5, **options) as llm:
        config = GRPOConfig(
            output, max_steps=max_steps, learning_rate=2e-3, lr_scheduler_type="constant", temperature=0.8,
            per_device_train_batch_size=16, num_generations=8, max_completion_length=10, pad_to_multiple_of=None,
            gradient_checkpointing=False, bf16=on_gpu, use_cpu=not on_gpu, logging_steps=1, save_strategy="no",
            report_to="none", disable_tqdm=True,
        )  # fmt: skip
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False),
            reward_funcs=correct,
            args=config,
            train_dataset=sums(),
            processing_class=AutoTokenizer.from_pretrained(model),
            peft_config=LoraConfig(r=8, lora_alpha=16, use_dora=True, target_modules=["q_proj", "v_proj"]),
            rollout_func=make_rollout_func(llm, sleep=True),
            callbacks=[Plot()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.model.save_pretrained(output)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    train(sys.argv[1])
