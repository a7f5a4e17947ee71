import pytest

from tests.support.sandbox import Sandbox
from tp_runtime import SamplingParams


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def job(zoo, tiny_llm):
    """Arguments for cluster/job.py, and the lines that it should print."""
    arguments = [zoo.model("llama"), "--adapter", f"dora={zoo.adapters('llama')['dora']}", "--prompt", "Hello"]
    answers = tiny_llm.generate(["Hello"] * 2, SamplingParams(max_tokens=8, temperature=0), [None, "dora"])
    assert answers[0].text != answers[1].text
    lines = [dict(prompt="Hello", adapter=name, text=answers[index].text) for index, name in enumerate([None, "dora"])]
    return [*arguments, "--max-tokens", 8], lines
