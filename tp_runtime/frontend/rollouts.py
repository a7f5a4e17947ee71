"""Generates for TRL's `GRPOTrainer`."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import torch

from tp_plugins.errors import ConfigError, RequestError
from tp_runtime.frontend.llm import LLM
from tp_runtime.sampling_params import SamplingParams, StructuredOutputsParams

RolloutFunc = Callable[[list[Any], Any], dict[str, Any]]


def make_rollout_func(llm: LLM, adapter: str = "policy", *, sleep: bool = False) -> RolloutFunc:
    """The trainer's `rollout_func`. Each call loads its PEFT adapter as `adapter`, and samples as its config says.

    With `sleep`, the ranks hold their GPUs only during a call.
    """
    if not isinstance(llm, LLM):
        raise ConfigError(f"make_rollout_func takes an LLM, not {type(llm).__name__}")
    if llm._engine.options.logprobs_mode != "processed_logprobs":
        raise ConfigError("a trainer needs the distribution that was sampled; pass logprobs_mode='processed_logprobs'")
    if sleep:
        llm.sleep()

    def rollout_func(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        _check_trainer(trainer)
        prompt_ids, params = _token_ids(prompts, trainer), _sampling_params(trainer)
        # The trainer seeds `random`, and saves its state with each checkpoint.
        seeded = [dataclasses.replace(params, seed=random.getrandbits(63)) for _ in prompts]
        _load_policy(llm, adapter, trainer.accelerator.unwrap_model(trainer.model))
        if sleep:
            torch.cuda.empty_cache()  # what the last backward pass left
            llm.wake_up()
        try:
            answers = llm.generate(prompt_ids, seeded, adapter)
        finally:
            if sleep:
                llm.sleep()
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [answer.token_ids for answer in answers],
            "logprobs": [answer.logprobs for answer in answers],
        }

    return rollout_func


def _check_trainer(trainer: Any) -> None:
    if trainer.accelerator.num_processes > 1:
        raise ConfigError("the rollout_func serves a trainer of one process; for more, use AsyncGRPOTrainer and serve")
    if trainer.tools or trainer.environment_factories:
        raise ConfigError("the rollout_func generates one turn, so it supports neither tools nor environment_factory")


def _load_policy(llm: LLM, name: str, model: Any) -> None:
    if not hasattr(model, "peft_config"):
        raise ConfigError("only an adapter can be trained, since the ranks keep their weights; pass peft_config")
    from peft import get_peft_model_state_dict

    (active, *others) = model.active_adapters
    if others:
        raise ConfigError(f"a request has one adapter, but the trainer's model has {len(others) + 1} active")
    tensors = get_peft_model_state_dict(model, adapter_name=active, save_embedding_layers=False)
    llm.load_adapter(name, tensors, replace=True, config=model.peft_config[active], pin=True)


def _token_ids(prompts: list[Any], trainer: Any) -> list[list[int]]:
    """By the trainer's tokenizer, as it would encode them itself."""
    if isinstance(prompts[0], str):
        return trainer.processing_class(text=prompts, return_tensors=None)["input_ids"]
    contents = (message.get("content") for prompt in prompts for message in prompt)
    for part in (part for content in contents if isinstance(content, list) for part in content):
        if part.get("type") != "text":
            raise RequestError(f"a prompt has a part of the type {part.get('type')!r}, and only text is supported")
    return trainer.processing_class.apply_chat_template(
        prompts, chat_template=trainer.chat_template, add_generation_prompt=True, tokenize=True, return_dict=True,
        return_tensors=None, **trainer.chat_template_kwargs,
    )["input_ids"]  # fmt: skip


def _sampling_params(trainer: Any) -> SamplingParams:
    """As under TRL's `use_vllm`, `generation_kwargs` are fields of `SamplingParams`."""
    args, given = trainer.args, dict(trainer.args.generation_kwargs or {})
    allowed = {field.name for field in dataclasses.fields(SamplingParams)} - {"n", "seed"}
    if unknown := sorted(given.keys() - allowed):
        raise ConfigError(f"generation_kwargs has {unknown[0]}, and takes SamplingParams' fields except n and seed")
    if regex := args.vllm_structured_outputs_regex:
        given.setdefault("structured_outputs", {"regex": regex})
    if isinstance(given.get("structured_outputs"), dict):
        given["structured_outputs"] = StructuredOutputsParams(**given["structured_outputs"])
    from_config = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_k": args.top_k or 0,
        "top_p": args.top_p,
        "min_p": args.min_p or 0,
        "repetition_penalty": args.repetition_penalty,
        "stop_token_ids": trainer.eos_token_ids,
        "ignore_eos": True,  # the trainer would take an answer that ends on any other token for one that was cut
        "detokenize": bool(given.get("stop")),
    }
    return SamplingParams(**from_config | given)
