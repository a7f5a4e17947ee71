"""The files in cluster/, against their tools' schemas and against each other."""

import pkgutil
import re
import subprocess
import tomllib

import typer
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve.schema import ServeDeploySchema

from tests.support.sandbox import ROOT
from tp_runtime.cli import app

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def load(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def test_the_cluster_yaml_meets_rays_schema_with_workers_too():
    config = load("ray-cluster.yaml")
    config["provider"] |= {"head_ip": "192.0.2.1", "worker_ips": ["192.0.2.2", "192.0.2.3"]}
    validate_config(prepared := prepare_config(config))
    assert prepared["max_workers"] == 2
    assert any("pip install" in command for command in prepared["worker_setup_commands"])


def test_the_runtime_environment_has_every_package_and_dependency():
    environment = RuntimeEnv(**load("runtime-env.yaml"))
    needed = PROJECT["project"]["dependencies"] + PROJECT["project"]["optional-dependencies"]["cuda"]
    assert set(environment.pip_config()["packages"]) == {name for name in needed if not name.startswith("ray")}
    assert environment.py_modules() == PACKAGES


def test_the_ray_job_runs_what_the_dockerfile_builds():
    spec, dockerfile = load("rayjob.yaml")["spec"], (ROOT / "cluster/Dockerfile").read_text()
    assert f"ARG RAY_VERSION={spec['rayClusterSpec']['rayVersion']}\n" in dockerfile
    copied = [name for line in re.findall("^COPY (.*)", dockerfile, re.MULTILINE) for name in line.split()[:-1]]
    assert all((ROOT / name).exists() for name in copied)
    assert {package.split("/")[0] for package in PACKAGES} <= set(copied)
    assert spec["entrypoint"].split()[1].removeprefix("/opt/tp-runtime/") in copied
    assert set(re.findall("^!(.*)", (ROOT / "cluster/Dockerfile.dockerignore").read_text(), re.MULTILINE)) == set(
        copied
    )


def test_the_deployment_runs_a_valid_command_and_probes_routes_that_need_no_key():
    deployment, _ = yaml.safe_load_all((ROOT / "cluster/serve.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    _, name, *arguments = container["command"] + container["args"]
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert given["port"] == container["ports"][0]["containerPort"]
    assert given["drain_timeout"] < pod["terminationGracePeriodSeconds"]
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert probes == ["/live", "/live", "/ready"]


def test_the_ray_service_has_a_valid_serve_config_whose_replicas_fit_its_workers():
    spec = load("rayservice.yaml")["spec"]
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"])).applications
    built = call_user_app_builder_with_args_if_necessary(
        pkgutil.resolve_name(application.import_path), application.args
    )
    server = built._bound_deployment.init_args[0]._bound_deployment
    (workers,) = spec["rayClusterConfig"]["workerGroupSpecs"]
    (container,) = workers["template"]["spec"]["containers"]
    gpus = sum(bundle.get("GPU", 0) for bundle in server._replica_config.placement_group_bundles)
    assert gpus == int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert server._deployment_config.autoscaling_config.max_replicas == workers["maxReplicas"]
    assert spec["rayClusterConfig"]["rayVersion"] == load("rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"]


def test_the_slurm_script_starts_a_rank_for_each_task_with_its_arguments(tmp_path):
    (tmp_path / "mpirun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_NTASKS": "4"}
    words = subprocess.check_output(
        [ROOT / "cluster/slurm.sbatch", "my model"], env=environment, text=True
    ).splitlines()
    assert words == ["-n", "4", "--bind-to", "none", "tp-runtime", "batch", "my model", "--launcher", "mpi"]
