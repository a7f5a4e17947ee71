"""What the scenarios share. Each is run as `SCENARIO.py FACTS.json` inside the sandbox, which alone reaches its Ray."""

import contextlib
import io
import json
import os
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import ray

facts = SimpleNamespace(**json.loads(Path(sys.argv[1]).read_text()))
ray._private.worker._worker_logs_enabled = False  # or Ray reports killed ranks among what an example prints
ray.init("auto", log_to_driver=False)


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.2)
    return value


@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error said {text!r}")


def run_example(name):
    """The lines that it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(f"examples/{name}.py")["main"](facts.model, facts.adapters["dora"], "cpu")
    return printed.getvalue().splitlines()


def live_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def rank_pids():
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return sorted(actor["Pid"] for actor in actors if actor["ActorClassName"] == "RankActor")


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_until_all_is_free():
    wait_until(lambda: not (rank_pids() or live_groups()))
    wait_until(
        lambda: all(ray.available_resources().get(kind) == ray.cluster_resources()[kind] for kind in ("CPU", "GPU"))
    )
