"""Real `ray up` and `ray submit`, with the shipped files, to an sshd in a sandbox."""

import json
import os
import re
import shutil
import site
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

from tests.support.sandbox import PATH, QUIET_RAY, ROOT, eventually, need

pytestmark = [pytest.mark.timeout(900), pytest.mark.skipif(os.geteuid() != 0, reason="sshd needs root")]


def prepare_node(home):
    """The environment that the YAML installs into, with the dependencies already there but not the package."""
    environment = home / "tp-runtime-env"
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    (environment / "bin/ray").write_text(f"#!{environment}/bin/python\nfrom ray.scripts.scripts import main\nmain()\n")
    (environment / "bin/ray").chmod(0o755)
    (home / ".bash_profile").write_text("source ~/.bashrc\n")
    (home / ".bashrc").touch()
    return packages


def start_sshd(sandbox, home):
    folder = sandbox.folder
    for key in ("host", "user"):
        sandbox.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads the second as "isolation: no"
    settings = QUIET_RAY | offline | {"HOME": home, "TMPDIR": sandbox.temp, "RAY_enable_worker_prestart": "0"}
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        f"StrictModes no\nPasswordAuthentication no\nSetEnv {' '.join(f'{k}={v}' for k, v in settings.items())}\n"
    )
    sandbox.run("bash", "-c", "mount -t tmpfs none /run && mkdir /run/sshd")
    sandbox.run(shutil.which("sshd", path=PATH), "-f", folder / "sshd_config")


def test_ray_up_installs_the_package_and_ray_submit_runs_the_job(sandbox, job):
    need("sshd", "ssh", "rsync")
    arguments, expected = job
    home = sandbox.folder / "node"
    packages = prepare_node(home)
    start_sshd(sandbox, home)
    config = yaml.safe_load((ROOT / "cluster/ray-cluster.yaml").read_text())
    config["provider"]["head_ip"] = "127.0.0.1"
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(sandbox.folder / "user")}
    (filled := sandbox.folder / "cluster.yaml").write_text(yaml.safe_dump(config))

    sandbox.run("ray", "up", "--yes", "--no-config-cache", filled)
    assert (packages / "tp_workers/actor.py").exists()
    assert (home / ".ray/auth_token").read_text() == (sandbox.home / ".ray/auth_token").read_text()
    output = sandbox.run("ray", "submit", "--no-config-cache", filled, "cluster/job.py", "--", *arguments).stdout
    assert "Joining the Ray cluster" in output
    assert [json.loads(line) for line in re.findall(r'{"prompt".*}', output)] == expected
    assert eventually(lambda: not sandbox.processes("RankActor"))
