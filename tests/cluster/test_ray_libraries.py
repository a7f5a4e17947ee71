"""Placement groups, Ray Data and Ray Serve on a real cluster. The assertions are in drivers/libraries/."""

import json
import subprocess

import pytest

from tests.support import agent
from tests.support.models import EOS, byte_tokenizer
from tests.support.sandbox import Sandbox
from tests.support.serving import write_tenants

pytestmark = pytest.mark.timeout(900)
DRIVERS = "tests/cluster/drivers/libraries"


@pytest.fixture(scope="module")
def cluster():
    with Sandbox() as sandbox:
        sandbox.environment |= {"RAY_enable_worker_prestart": "0", "OMP_NUM_THREADS": "1"}
        head = sandbox.start("python", f"{DRIVERS}/head.py", stdout=subprocess.PIPE)
        sandbox.environment["RAY_ADDRESS"] = head.stdout.readline().strip()
        assert sandbox.environment["RAY_ADDRESS"].startswith("127.0.0.1:")
        yield sandbox


@pytest.fixture
def facts(zoo, tmp_path):
    """The scenarios' files, and what transformers and PEFT answer."""
    tokenizer, hello = byte_tokenizer(), {}
    prompt = tokenizer("Hello", return_tensors="pt").input_ids
    for name in (None, "lora", "dora"):
        (ids,) = zoo.reference("llama", name).generate(prompt, max_new_tokens=8, pad_token_id=EOS)
        hello[name or "base"] = tokenizer.decode(ids[prompt.shape[1] :], skip_special_tokens=True)
    assert len(set(hello.values())) == 3
    known = {
        "model": zoo.model("llama"),
        "adapters": zoo.adapters("llama") | {"agent": agent.trained(zoo)},
        "tenants": write_tenants(tmp_path / "tenants.toml", acme=dict(models=["dora"], max_sequences=2)),
        "hello": hello,
        "question": agent.QUESTION,
        "tools": [{"type": "function", "function": {"name": "weather"}}],
        "calls": agent.CALLS,
    }
    (tmp_path / "facts.json").write_text(json.dumps(known, default=str))
    return tmp_path / "facts.json"


@pytest.mark.parametrize("scenario", ["placement", "dataset", "deployment"])
def test_the_scenario(cluster, facts, scenario):
    cluster.run("python", f"{DRIVERS}/{scenario}.py", facts, timeout=800)
