"""The Ray that an `LLM` starts for itself, with none of the settings that the other tests give Ray."""

import os
import re
import signal
import subprocess

import pytest

from tests.support.sandbox import Sandbox, eventually, need

pytestmark = pytest.mark.timeout(600)
DRIVER = "tests/cluster/drivers/embedded.py"


@pytest.fixture
def bare():
    with Sandbox(quiet=False) as sandbox:
        yield sandbox


def test_it_is_quiet_leaves_nothing_and_starts_again(bare, zoo):
    need("strace")
    trace = bare.folder / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", trace, "-e", "trace=connect,bind,sendto"]
    done = bare.run(*strace, "python", DRIVER, zoo.model("llama"), "twice")
    assert done.stdout == ""
    assert "token" not in done.stderr
    assert not bare.processes()
    assert not list(bare.home.iterdir())
    assert not list(bare.temp.glob("tp-runtime-*"))

    pattern = r'(connect|bind|sendto)\(.*?port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    calls = set(re.findall(pattern, trace.read_text()))
    assert {call for call, _, _ in calls} >= {"connect", "bind"}
    assert not [call for call in calls if call[2] not in ("127.0.0.1", "::ffff:127.0.0.1", "::1") or call[1] == "53"]


@pytest.mark.parametrize("ending", ["Ctrl-C", "timeout", "SIGKILL"])
def test_no_process_outlives_the_driver(bare, zoo, ending):
    command = ["setsid", "env", "--default-signal=INT", "python", DRIVER, zoo.model("llama"), "forever"]
    bare.start(*command, stdout=subprocess.PIPE).stdout.readline()
    (driver,) = [process for process in bare.processes(DRIVER) if process.cmdline()[:2] == ["python", DRIVER]]
    (rank,) = bare.processes("RankActor")
    rank.suspend()  # so that it cannot notice anything and leave by itself
    if ending == "Ctrl-C":
        os.killpg(driver.pid, signal.SIGINT)  # a terminal signals the whole group
    elif ending == "timeout":
        os.killpg(driver.pid, signal.SIGTERM)  # and so does this command
    else:
        driver.kill()
    assert eventually(lambda: not bare.processes(), 30), [process.cmdline() for process in bare.processes()]
    assert not list(bare.temp.glob("tp-runtime-*"))
