import pytest

from tp_runtime import LLM


@pytest.fixture(scope="session")
def _rollout_llm(ray_session, zoo):
    options = dict(engine="cpu", max_num_batched_tokens=48, logprobs_mode="processed_logprobs")
    with LLM(zoo.model("llama"), 2, data_parallel_size=2, **options) as llm:
        yield llm


@pytest.fixture
def rollout_llm(_rollout_llm):
    """Two groups of two CPU ranks, awake and with no adapter."""
    yield _rollout_llm
    _rollout_llm.wake_up()
    for info in _rollout_llm.adapters():
        _rollout_llm.unload_adapter(info.name)
