"""A real `ray start` head with token authentication and no room for ranks, and nodes that cannot see its files."""

import json
import secrets
import subprocess

import psutil
import pytest
import yaml

from tests.support.faults import workload
from tests.support.sandbox import ROOT, Sandbox, eventually, hiding

pytestmark = pytest.mark.timeout(900)
ADDRESS = "127.0.0.1:6379"  # of the sandbox's own loopback


class Cluster:
    def __init__(self, sandbox, hidden):
        self.sandbox, self._hidden, self.nodes = sandbox, (hidden, sandbox.temp), {}
        sandbox.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        sandbox.environment |= {"RAY_enable_worker_prestart": "0"}
        sandbox.run("ray", "start", "--head", "--port=6379", "--num-cpus=0", f"--object-store-memory={100 << 20}")

    def add_nodes(self, *cpus):
        own_pids = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*own_pids, *hiding(*self._hidden), "python", "tests/cluster/drivers/node.py", ADDRESS]
        started = [self.sandbox.start(*command, count, stdout=subprocess.PIPE) for count in cpus]
        names = [f"127.0.0.1/{process.stdout.readline()[:8]}" for process in started]
        self.nodes.update(zip(names, started, strict=True))
        return names

    def lose(self, name):
        """Every process of the node dies at once, with the first of its pid namespace."""
        (unshare,) = psutil.Process(self.nodes.pop(name).pid).children()
        unshare.children()[0].kill()


@pytest.fixture(scope="module")
def cluster(zoo):
    with Sandbox() as sandbox:
        cluster = Cluster(sandbox, zoo.model("llama").parent)
        cluster.add_nodes(1, 1)
        yield cluster


def test_ray_job_submit_with_the_shipped_runtime_environment(cluster, job, tmp_path):
    arguments, expected = job
    environment = yaml.safe_load((ROOT / "cluster/runtime-env.yaml").read_text())
    del environment["pip"]  # the sandbox reaches no index, and its nodes have the dependencies
    (tmp_path / "env.yaml").write_text(yaml.safe_dump(environment))
    submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", "--runtime-env", tmp_path / "env.yaml"]
    output = cluster.sandbox.run(*submit, "--", "python", "job.py", *arguments, "-tp", 2).stdout
    assert [json.loads(line) for line in output.splitlines() if line.startswith('{"prompt"')] == expected
    assert output.count("files go through the object store") == 2
    assert eventually(lambda: not cluster.sandbox.processes("RankActor"))


def test_a_wrong_token_is_refused_by_name(cluster, job):
    wrong = {"RAY_AUTH_TOKEN": "wrong"}
    done = cluster.sandbox.run("python", "cluster/job.py", *job[0], env=wrong, status=1)
    assert f"error: cannot authenticate to the Ray cluster at {ADDRESS}" in done.stderr


def test_ranks_span_nodes_outlive_one_and_pack_when_they_can(cluster, zoo, tiny_llm):
    command = ["python", "tests/cluster/drivers/across_nodes.py", zoo.model("llama"), zoo.adapters("llama")["dora"]]
    driver = cluster.sandbox.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)  # it has no RAY_ADDRESS
    reports = map(json.loads, driver.stdout)
    first = next(reports)
    assert sorted(first) == sorted(cluster.nodes)

    (large,) = cluster.add_nodes(2)
    cluster.lose(first[1])
    print(file=driver.stdin, flush=True)
    assert next(reports) == workload(tiny_llm, ["dora"])
    assert next(reports) == [large, large]

    error, seconds = next(reports)
    assert "cannot place 5 ranks with 1 CPU each within placement_timeout=1 s" in error
    assert 1 <= seconds < 60
    assert next(reports) == ["CREATED"]
    assert driver.wait() == 0
    assert eventually(lambda: not cluster.sandbox.processes("RankActor"))
    assert cluster.sandbox.processes("gcs_server")
