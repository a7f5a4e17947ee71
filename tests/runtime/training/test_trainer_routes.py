"""The server under TRL's asynchronous trainer: its own client, adapter sync and rollout loop, unchanged."""

import logging
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.experimental.async_distillation.async_rollout_worker import _parse_teacher_logprobs_at_position
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, AsyncRolloutWorker, select_adapter_sync

from tests.support.models import ALL, EOS, all_logprobs, load, random_prompts
from tests.support.serving import KEY, paused, running_server, wait_until, write_tenants
from tp_runtime.openai.server.trainer_routes import TRAINER_PATHS
from tp_runtime.tokenizer import Tokenizer

(PROMPT,) = random_prompts([7])
TEXT = dict(prompt=PROMPT, max_tokens=3, temperature=0, return_token_ids=True)


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def complete(served, **fields):
    return served.http.post("/v1/completions", json=TEXT | fields)


def rollout_loop(worker, **arguments):
    """What the worker would run in a process of its own, which takes long to start."""
    return AsyncRolloutLoop(
        **arguments, rollout_buffer=worker.rollout_buffer, model_version_value=worker._model_version_value,
        token_allowance=worker.token_allowance, heartbeat_value=worker._heartbeat_value,
        failed_event=worker._failed_event, exception_info_queue=worker._exception_info_queue,
        metrics_queue=worker.metrics_queue,
    )  # fmt: skip


def test_rollouts_follow_each_adapter_that_trl_syncs(rollout_llm, zoo, tmp_path, caplog):
    model = get_peft_model(load(zoo.model("llama")), LoraConfig(r=4, target_modules=ALL)).eval()
    with running_server(rollout_llm, loadable=tmp_path, trainer_routes=True) as served:
        config = AsyncGRPOConfig(
            str(tmp_path), vllm_server_base_url=served.url, temperature=0.7, num_generations=2, max_staleness=1,
            max_completion_length=5, max_concurrent_rollouts=2, use_cpu=True, bf16=False, report_to="none",
        )  # fmt: skip
        client, worker = AsyncVLLMClient(served.url, 60), AsyncRolloutWorker(config)
        for queue in (worker.rollout_buffer, worker.metrics_queue):
            queue.cancel_join_thread()  # or what is left in it would block the exit
        trainer = types.SimpleNamespace(
            accelerator=Accelerator(cpu=True), model=model, args=config, vllm_client=client, rollout_worker=worker,
            model_version=0, _lora_name="trl-policy", _lora_dir=str(tmp_path / ".vllm_lora"), _adapter_name="default",
        )  # fmt: skip
        client.wait_for_server_ready()
        assert select_adapter_sync(client.get_server_info(), model, config)
        assert (client.get_dtype(), client.get_world_size(), client.get_max_model_len()) == ("torch.float32", 4, 512)
        with pytest.raises(Exception, match="plain LoRA"):
            client.init_weight_transfer_engine({})

        def step():
            with torch.no_grad():
                for parameter in (one for one in model.parameters() if one.requires_grad):
                    parameter += 0.05 * torch.randn_like(parameter)
            AsyncGRPOTrainer._sync_weight_lora(trainer, 0)

        step()
        prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Hi"}]] * 4})
        loop = rollout_loop(
            worker, config=config, model_name="base", lora_name="trl-policy", dataset=prompts, eos_token_ids=[EOS],
            reward_funcs=[first_token], processing_class=rollout_llm.get_tokenizer(),
        )  # fmt: skip
        loop._metrics_poll_s = 0.05
        (thread := threading.Thread(target=loop._run)).start()
        try:
            for version in (1, 2, 3):
                while getattr(sample := worker.rollout_buffer.get(timeout=60), "model_version", 0) != version:
                    pass
                assert_sampled_from(model, sample)
                step()
        finally:
            loop._loop.call_soon_threadsafe(loop._stop_event.set)
            thread.join()
    assert not worker._failed_event.is_set()
    assert [info.name for info in rollout_llm.adapters()] == ["trl-policy-v3", "trl-policy-v4"]
    assert [
        one.message for one in caplog.records if one.name.startswith("trl") and one.levelno >= logging.WARNING
    ] == []


def assert_sampled_from(model, sample):
    ids, generated = sample.input_ids.tolist(), torch.from_numpy(sample.completion_mask[1:]).bool()
    theirs = (all_logprobs(model, ids)[:-1] / 0.7).log_softmax(1)[generated]
    chosen = theirs.gather(1, torch.tensor(ids[1:])[generated, None])[:, 0]
    torch.testing.assert_close(torch.from_numpy(sample.old_log_probs[1:])[generated].float(), chosen, atol=1e-3, rtol=0)
    likeliest = torch.from_numpy(sample.sampler_ids[1:])[generated][:, :8]
    assert likeliest.tolist() == theirs.topk(8).indices.tolist()


@pytest.mark.parametrize("count", [0, 3])
def test_prompt_logprobs_as_trl_reads_a_teachers(tiny_llm, zoo, count):
    with running_server(tiny_llm) as served:
        (choice,) = complete(served, model="dora", prompt_logprobs=count).json()["choices"]
        for field in ("echo", "stream"):
            assert f"with {field}" in complete(served, prompt_logprobs=1, **{field: True}).json()["error"]["message"]
    first, *positions = choice["prompt_logprobs"]
    assert first is None and choice["adapter_version"] >= 1
    table = all_logprobs(zoo.reference("llama", "dora"), PROMPT)[:-1]
    for token, position, theirs in zip(PROMPT[1:], positions, table, strict=True):
        ids, logprobs = _parse_teacher_logprobs_at_position(position)
        assert ids == list(dict.fromkeys([*theirs.topk(count).indices.tolist(), token]))
        assert logprobs == pytest.approx(theirs[ids].tolist(), abs=1e-4)
        assert (position[str(token)]["rank"] == 1) == (token == theirs.argmax())


def test_tokens_as_ids_need_no_tokenizer(tiny_llm, tmp_path, monkeypatch):
    as_ids = dict(return_tokens_as_token_ids=True, return_token_ids=True)
    with running_server(tiny_llm) as served:
        hello = [{"role": "user", "content": "Hi"}]
        reply = served.client.chat.completions.create(
            model="base", messages=hello, max_tokens=3, logprobs=True, extra_body=as_ids
        ).choices[0]
        assert [one.token for one in reply.logprobs.content] == [f"token_id:{token}" for token in reply.token_ids]
        monkeypatch.setattr(tiny_llm._engine, "tokenizer", Tokenizer(tmp_path))
        (choice,) = complete(served, logprobs=1, **as_ids).json()["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_the_routes_are_off_by_default_and_closed_to_tenants(tiny_llm, tmp_path):
    def replies(client):
        methods = (
            "GET" if path in ("/server_info", "/get_world_size", "/is_sleeping") else "POST" for path in TRAINER_PATHS
        )
        return [client.request(method, path) for method, path in zip(methods, TRAINER_PATHS, strict=True)]

    with running_server(tiny_llm) as served:
        assert all(one.status_code == 404 and "--enable-trainer-routes" in one.text for one in replies(served.http))
        assert "vllm:" not in served.http.get("/metrics").text
    tenants = write_tenants(tmp_path / "tenants.toml", acme=dict(models=["*"]))
    with running_server(tiny_llm, api_key=KEY, tenants=tenants, trainer_routes=True) as served:
        for key, status in (("acme", 403), ("wrong", 401)):
            with served.as_tenant(key) as client:
                assert {one.status_code for one in replies(client)} == {status}
        assert not served.state.paused and not tiny_llm.is_sleeping()


def test_sleep_over_http(rollout_llm, tmp_path):
    tenants = write_tenants(tmp_path / "tenants.toml", acme=dict(models=["*"]))
    with running_server(rollout_llm, api_key=KEY, tenants=tenants, trainer_routes=True) as served:
        expected = complete(served).json()["choices"]
        assert served.http.post("/sleep?level=2").status_code == 400
        assert served.http.post("/sleep").json() == served.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert [served.http.get(path).status_code for path in ("/ready", "/health", "/live")] == [503, 200, 200]
        with served.as_tenant("acme") as acme:
            refused = acme.post("/v1/completions", json=TEXT | dict(stream=True))
        assert refused.status_code == 503 and "asleep" in refused.text
        assert served.http.post("/wake_up").json() == {"is_sleeping": False}
        assert complete(served).json()["choices"] == expected


def test_a_pause_holds_new_requests_for_the_new_version(tiny_llm, zoo):
    tiny_llm.load_adapter("held", zoo.adapters("llama")["lora"])
    with running_server(tiny_llm, trainer_routes=True) as served, ThreadPoolExecutor() as pool:
        assert served.http.post("/pause?mode=freeze").status_code == 400
        with paused(tiny_llm):
            early = pool.submit(complete, served, model="held")
            wait_until(lambda: tiny_llm._engine.core_client.cores[0].num_unfinished_requests)
            served.http.post("/pause?mode=keep").raise_for_status()
            waiting = pool.submit(served.http.post, "/pause?mode=wait")
            late = pool.submit(complete, served, model="held")
            wait_until(lambda: any(request.is_held for request in list(served.state.requests)))
            assert not waiting.done()
        waiting.result().raise_for_status()
        tiny_llm.load_adapter("held", zoo.adapters("llama")["dora"], replace=True)
        served.http.post("/resume").raise_for_status()
        assert [one.result().json()["choices"][0]["adapter_version"] for one in (early, late)] == [1, 2]

        with paused(tiny_llm):
            aborted = pool.submit(complete, served)
            wait_until(lambda: served.state.requests)
            served.http.post("/pause").raise_for_status()
            assert aborted.result().status_code == 503
    tiny_llm.unload_adapter("held")
