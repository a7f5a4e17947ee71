"""The Ray Serve application, through the openai client."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.serve.schema import ServeDeploySchema
from scenario import facts, raises, rank_pids, run_example, signal_all, wait_until, wait_until_all_is_free

from tp_runtime.ray.serve import build_openai_app

URL = "http://127.0.0.1:8000"
os.environ["TP_RUNTIME_API_KEY"] = "operator"
http = httpx.Client(base_url=URL, headers={"authorization": "Bearer operator"}, timeout=180)
operator = openai.OpenAI(base_url=f"{URL}/v1", api_key="operator", max_retries=0, timeout=180)
acme = operator.with_options(api_key="acme")
pool = ThreadPoolExecutor(4)


def hello(model, client=operator, **fields):
    return client.completions.create(**dict(model=model, prompt="Hello", max_tokens=8, temperature=0) | fields)


def metric(name):
    """By replica."""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return {sample.labels["replica"]: sample.value for sample in samples if sample.name == f"tp_runtime_{name}"}


def replica_pids():
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return {actor["Name"].rpartition("#")[2]: actor["Pid"] for actor in actors if "#LLMServer#" in actor["Name"]}


def answers_as_the_server_does():
    for name in ("base", "dora"):
        assert hello(name).choices[0].text == facts.hello[name]
    ask = dict(messages=[{"role": "user", "content": facts.question}], temperature=0)
    calls = operator.chat.completions.create(model="agent", tools=facts.tools, **ask).choices[0].message.tool_calls
    assert [
        {"name": one.function.name, "arguments": json.loads(one.function.arguments)} for one in calls
    ] == facts.calls
    assert hello("dora", extra_body={"structured_outputs": {"choice": ["yes", "no"]}}).choices[0].text in ("yes", "no")
    assert http.post("/v1/completions", content=b"{").json()["error"]["code"] == "invalid_json"
    assert http.post("/v1/completions", content=iter([b" " * (9 << 20)])).status_code == 413
    assert http.post("/v1/load_lora_adapter", json={}).status_code == 404


def keeps_tenants_apart():
    assert [model.id for model in acme.models.list()] == ["dora"]
    with raises(openai.NotFoundError, "does not exist"):
        hello("lora", acme)
    with raises(openai.RateLimitError, "may have 2 unfinished sequences"):
        hello("dora", acme, n=3)
    with raises(openai.AuthenticationError, "API key"):
        hello("dora", operator.with_options(api_key="wrong"))
    assert http.get("/metrics", headers={"authorization": "Bearer acme"}).status_code == 403
    Path(facts.tenants).write_text(Path(facts.tenants).read_text().replace('["dora"]', '["lora"]'))
    wait_until(lambda: [model.id for model in acme.models.list()] == ["lora"])


def stalled_stream():
    """A stream that has begun, and the ranks, which are stopped so that it stays unfinished for as long as it takes."""
    ranks = rank_pids()
    stream = hello("dora", max_tokens=500, n=4, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    signal_all(ranks, signal.SIGSTOP)
    return stream, ranks


def aborts_on_a_disconnect_then_scales_up_and_survives_a_rank():
    stream, ranks = stalled_stream()
    assert sum(metric("requests_accepted").values()) == 4
    stream.close()
    wait_until(lambda: not sum(metric("requests_accepted").values()))
    (first,) = metric("requests_accepted")
    streams = [pool.submit(lambda: list(hello("dora", stream=True))) for _ in range(3)]
    wait_until(lambda: len(metric("requests_accepted")) == 2)
    signal_all(ranks, signal.SIGKILL)
    for stream in streams:
        assert "".join(chunk.choices[0].text for chunk in stream.result()) == facts.hello["dora"]
    assert metric("rank_restarts_total")[first] == 1


def sends_an_adapter_to_its_holder():
    """Each replica is given two adapters behind the router's back, so that only their reports can tell it."""
    controller = serve.context._get_global_client()._controller

    def running():
        everything = ray.get(controller._all_running_replicas.remote())
        return next(replicas for deployment, replicas in everything.items() if deployment.name == "LLMServer")

    def pin(actor, name, folder):
        server = actor._replica_impl._user_callable_wrapper.user_callable
        server._engine.adapter_registry.load(name, folder, pin=True)

    holders = dict(zip("abcd", running() * 2, strict=True))
    for name, replica in holders.items():
        ray.get(replica.get_actor_handle().__ray_call__.remote(pin, name, facts.adapters["partial"]))
    wait_until(lambda: all(one.routing_stats.get("ready") for one in running()))
    wait_until(lambda: set(holders) <= {name for one in running() for name in one.routing_stats["models"]})
    before = metric("generated_tokens_total")
    for name, replica in holders.items():
        hello(name, max_tokens=1)
        before[replica.replica_id.unique_id] += 1
        assert metric("generated_tokens_total") == before


def tells_the_client_of_a_dead_replica():
    stream, ranks = stalled_stream()
    (busy,) = (replica for replica, count in metric("requests_accepted").items() if count)
    os.kill(replica_pids()[busy], signal.SIGKILL)
    signal_all(ranks, signal.SIGCONT)
    with raises(openai.APIError, "the replica that had the request has died"):
        list(stream)


def replaces_a_replica_that_gave_up():
    """This one comes from a Serve config, as a RayService's does."""
    application = {
        "import_path": "tp_runtime.ray.serve:build_openai_app",
        "args": {"model": facts.model, "engine": "cpu", "max_restarts": 0, "served_model_name": "base"},
        "deployments": [{"name": "LLMServer", "health_check_period_s": 0.5}],
    }
    serve.context._get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
    wait_until(lambda: http.get("/health").status_code == 200)
    (old,) = replica_pids()
    signal_all(rank_pids(), signal.SIGKILL)
    wait_until(lambda: old not in replica_pids() and http.get("/health").status_code == 200)
    assert hello("base").choices[0].text == facts.hello["base"]


printed = run_example("ray_serve")
assert printed == [f"mine: {facts.hello['dora']!r}"], printed
scaling = dict(
    max_replicas=2, target_ongoing_requests=2, upscale_delay_s=0, look_back_period_s=1, metrics_interval_s=0.5
)  # fmt: skip
serve.run(
    build_openai_app(
        {
            "model": facts.model, "served_model_name": "base", "adapters": facts.adapters, "tenants": facts.tenants,
            "tensor_parallel_size": 2, "engine": "cpu", "step_timeout": 600,
            "deployment_config": {"autoscaling_config": scaling, "health_check_period_s": 1},
        }
    )
)  # fmt: skip
answers_as_the_server_does()
keeps_tenants_apart()
aborts_on_a_disconnect_then_scales_up_and_survives_a_rank()
sends_an_adapter_to_its_holder()
tells_the_client_of_a_dead_replica()
serve.delete("default")
replaces_a_replica_that_gave_up()
serve.shutdown()
wait_until_all_is_free()
