"""What is settled, or refused, before any actor starts."""

import pytest

from tp_runtime import LLM, ConfigError
from tp_runtime.ray.data import generate
from tp_runtime.ray.serve import build_openai_app


def server(**arguments):
    return build_openai_app({"model": "m", **arguments})._bound_deployment.init_args[0]._bound_deployment


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (dict(enable_adapter_loading=True), "enable_adapter_loading is not available.*adapter_dir"),
        (dict(api_key="secret"), "set TP_RUNTIME_API_KEY"),
        (dict(launcher="mpi"), "Ray Serve needs launcher='ray'"),
        (dict(placement_group_bundle_indices=[0]), "not for Ray Serve"),
        (dict(max_lora=2), "did you mean max_loras"),
        (dict(max_queue=0), "max_queue"),
        (dict(model=None), "model"),
        (dict(deployment_config={"replicas": 2}), "deployment_config.*replicas"),
        (dict(deployment_config={"placement_group_bundles": [{"CPU": 1}]}), "placement_group_bundles"),
    ],
)
def test_the_application_refuses(arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        server(**arguments)


def test_an_empty_key_does_not_open_the_application(monkeypatch):
    monkeypatch.setenv("TP_RUNTIME_API_KEY", "")
    with pytest.raises(ConfigError, match="API key"):
        server()


def test_a_replica_reserves_its_gpus_and_scales_at_half_its_batch():
    built = server(tensor_parallel_size=2, data_parallel_size=2, deployment_config={"num_replicas": "auto"})
    assert built._replica_config.placement_group_bundles == [{"CPU": 1}, *[{"GPU": 1}] * 4]
    assert built._deployment_config.autoscaling_config.target_ongoing_requests == 256


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (dict(sampling_params={"max_tokens": 1}), "must be a SamplingParams"),
        (dict(concurrency=(1, 2)), "concurrency must be a positive integer"),
        (dict(launcher="mpi"), "Ray Data needs launcher='ray'"),
    ],
)
def test_the_stage_refuses(arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        generate(None, "m", **arguments)


def test_bundle_indices_need_a_placement_group(ray_session, zoo):
    with pytest.raises(ConfigError, match="needs a Ray actor or task in a placement group"):
        LLM(zoo.model("llama"), engine="cpu", placement_group_bundle_indices=[0])
