"""A machine of one's own: namespaces with only a loopback, in which every process ends with the sandbox."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
SOURCES = os.pathsep.join(str(ROOT / folder) for folder in ("", "workers", "plugins"))
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
# With these, and a cluster launcher's file in its home, a Ray node talks to 127.0.0.1 alone.
QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]


def run_without_interpreter(module, argument, **variables):
    """Run a module in a process where Triton really compiles, with these variables in its environment."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    command = [sys.executable, "-m", module, argument]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}; run .ci/system-packages")


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


def hiding(*folders):
    """The start of a command that runs as if on another machine, where these folders are empty."""
    mounts = "".join(f"mount -t tmpfs none '{folder}' && " for folder in folders)
    return ["unshare", "--mount", "bash", "-c", f'{mounts}exec "$@"', "hiding"]


class Sandbox:
    """`quiet=False` leaves out every setting that keeps Ray to the loopback."""

    def __init__(self, quiet=True):
        need("unshare", "nsenter", "ip")
        self.folder = Path(tempfile.mkdtemp(prefix="tp"))  # short, for Ray's sockets
        self.home, self.temp = self.folder / "home", self.folder / "t"
        self.home.mkdir()
        self.temp.mkdir()
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "NCCL_"))
        }
        self.environment = inherited | {
            "HOME": str(self.home), "TMPDIR": str(self.temp), "PATH": PATH, "PYTHONPATH": SOURCES,
            "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1",
        }  # fmt: skip
        if quiet:
            self.environment |= QUIET_RAY
            (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        spaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        first = "ip link set lo up && echo localhost >/proc/sys/kernel/hostname && echo up && read"
        self._keeper = subprocess.Popen(
            ["unshare", *_AS_ROOT, *spaces, "bash", "-c", first],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self.environment,
        )  # fmt: skip
        self._started = []
        if not self._keeper.stdout.readline():
            self.close()
            pytest.skip("this user may not make namespaces")
        (self._first,) = psutil.Process(self._keeper.pid).children()

    def start(self, *command, env=None, **options):
        user = ["--user", "--preserve-credentials"] if _AS_ROOT else []
        enter = ["nsenter", "--target", self._first.pid, *user, "--net", "--uts", "--pid", "--mount", "env", "-C", ROOT]
        environment = self.environment | (env or {})
        options.setdefault("stdin", subprocess.DEVNULL)
        self._started.append(
            subprocess.Popen(list(map(str, [*enter, *command])), env=environment, text=True, **options)
        )
        return self._started[-1]

    def run(self, *command, status=0, timeout=400, **options):
        """Output goes through files, since a daemon that the command starts would hold a pipe open."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            process = self.start(*command, stdout=out, stderr=err, **options)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            out.seek(0), err.seek(0)
            done = subprocess.CompletedProcess(command, process.returncode, out.read(), err.read())
        assert done.returncode == status or (status is None and done.returncode), f"{done.stdout}\n{done.stderr}"
        return done

    def processes(self, named=""):
        """The living processes in the sandbox that have `named` in their command lines."""
        network, found = os.readlink(f"/proc/{self._first.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                inside = os.readlink(f"/proc/{process.pid}/ns/net") == network
                ours = process.pid in (self._keeper.pid, self._first.pid) or process.name() == "nsenter"
                if inside and not ours and named in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def close(self):
        self._keeper.stdin.close()
        for process in (*self._started, self._keeper):
            with process:
                pass
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
