"""Joins a running Ray cluster, or starts a private one that talks to this machine only."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, services
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from tp_plugins.errors import ConfigError, RankError
from tp_runtime.logger import log
from tp_workers.processes import Janitor, Process, restore_folder

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
ALL_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}  # so that NCCL can reach its peers
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes Ray bind and announce 127.0.0.1
}


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _own_signals() -> Iterator[None]:
    """`ray.init` replaces the program's SIGTERM handler, and adds one in C++ that prints a stack as if for a crash."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True, create=True):
            yield
    finally:
        # Where the program has none, Ray's stays: it raises SystemExit, so `with` blocks end.
        if handler and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


class RaySession:
    """Ray allows a process one connection, so every `LLM` shares this one. The last to leave ends what we began."""

    _lock = threading.Lock()
    num_users = 0
    _cleanup = contextlib.ExitStack()
    _janitor: Janitor
    _token: str
    embedded = False

    @classmethod
    def enter(cls) -> None:
        with cls._lock:
            if not ray.is_initialized():
                with _own_signals():
                    cls._connect()
            cls.num_users += 1

    @classmethod
    def leave(cls) -> None:
        with cls._lock:
            cls.num_users -= 1
            if not cls.num_users:
                cls._cleanup.close()
                cls.embedded = False

    @classmethod
    def adopt(cls, process: Process) -> None:
        """Have a process of the embedded Ray end with it, even if the driver is killed while that process hangs."""
        if cls.embedded:
            cls._janitor.watch(process)

    @classmethod
    def check(cls) -> None:
        """Ray replaces neither the driver's raylet nor its head, and starts no actor for a driver that has lost one."""
        if not ray.is_initialized():
            raise RankError("Ray has been shut down")
        node: Any = ray._private.worker._global_node
        for kind in (ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET):
            for started in node.all_processes.get(kind, ()):
                if (status := started.process.poll()) is not None:
                    raise RankError(
                        f"Ray's {kind} (pid {started.process.pid}) has died with status {status}, so no rank can start "
                        f"again; its log is in {node.get_logs_dir_path()}"
                    )
        here = ray.get_runtime_context().get_node_id()
        if not cls.embedded and any(one["NodeID"] == here and not one["Alive"] for one in ray.nodes()):
            raise RankError("the raylet of the driver's node has died, so no rank can start again")

    @classmethod
    def restore_home(cls) -> None:
        """Each new process of the embedded Ray reads the token there."""
        if cls.embedded:
            try:
                with cls._lock:
                    cls._write_home()
            except OSError as error:
                raise RankError(f"cannot restore the embedded Ray's temporary folder: {error}") from error

    @classmethod
    def _write_home(cls) -> None:
        restore_folder(home := cls._janitor.folder)
        for path, text in {home / "ray_bootstrap_config.yaml": "{}\n", home / ".ray/auth_token": cls._token}.items():
            if not path.exists():
                path.parent.mkdir(0o700, exist_ok=True)
                path.touch(0o600)
                path.write_text(text)

    @classmethod
    def _connect(cls) -> None:
        address = os.environ.get("RAY_ADDRESS")
        # Ray reports dead workers on stdout, which belongs to the caller. The engine core logs them too.
        cls._cleanup.enter_context(mock.patch("ray._private.worker._worker_logs_enabled", False, create=True))
        try:
            address = services.get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
            if address in (None, "local"):
                cls._start_embedded()
            elif "://" in address:
                raise ConfigError(
                    f"RAY_ADDRESS is {address}, but the driver must run on a node of the cluster; "
                    "use `ray job submit`, or set RAY_ADDRESS=local to run on this machine"
                )
            else:
                log.info("Joining the Ray cluster at %s", address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except BaseException as error:
            ray.shutdown()
            cls._cleanup.close()
            if isinstance(error, AuthenticationError):
                raise ConfigError(f"cannot authenticate to the Ray cluster at {address}: {error}") from error
            if isinstance(error, ConnectionError):
                advice = "start it, or run `ray stop` or set RAY_ADDRESS=local to do without it"
                raise ConfigError(f"cannot reach the Ray cluster at {address}; {advice}") from error
            if isinstance(error, OSError) and "AF_UNIX path" in str(error):
                raise ConfigError(f"Ray's sockets need a shorter folder, so set RAY_TMPDIR=/tmp: {error}") from error
            raise
        cls._cleanup.callback(ray.shutdown)

    @classmethod
    def _start_embedded(cls) -> None:
        """A head asks cloud metadata addresses who hosts it, unless its home holds a cluster launcher's file.

        That temporary home also holds the cluster's token, which Ray would otherwise make and announce on stdout.
        """
        log.info("Starting an embedded Ray")
        cls._janitor = cls._cleanup.enter_context(contextlib.closing(Janitor()))
        home, cls._token = str(cls._janitor.folder), secrets.token_hex(32)
        cls._write_home()
        forget_token = AuthenticationTokenLoader.instance().reset_cache
        forget_token()
        cls._cleanup.callback(forget_token)
        cls._cleanup.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment when Ray was imported
        user_base = {"PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local"))}
        with _environment(_QUIET | ALL_GPUS_VISIBLE | user_base | {"HOME": home, "RAY_enable_worker_prestart": "0"}):
            cls._on_lasting_thread(_start_head)
        cls.embedded = True
        # The raylet dies with this process, but its agents would linger for minutes, trying to report that.
        node: Any = ray._private.worker._global_node
        for raylet in node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]:
            for agent in psutil.Process(raylet.process.pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    cls.adopt(Process.local(agent.pid))

    @classmethod
    def _on_lasting_thread(cls, function: Callable[[], None]) -> None:
        """Linux kills Ray's processes when the thread that started them ends."""
        if threading.current_thread() is threading.main_thread():
            return function()
        outcome: Future[None] = Future()
        released = threading.Event()
        cls._cleanup.callback(released.set)

        def run() -> None:
            try:
                function()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)
            released.wait()

        threading.Thread(target=run, name="tp-runtime ray", daemon=True).start()
        outcome.result()


def _start_head() -> None:
    """Without the processes that a private Ray has no use for, each of which costs a second or more of start-up.

    The others leave our process group. If a signal to all of it ended the head, closing would wait a minute for that.
    """
    unused = {name: mock.DEFAULT for name in ("start_api_server", "start_monitor", "start_log_monitor")}
    minimal_agent = mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError, create=True)
    detached = functools.partial(subprocess.Popen, start_new_session=True)
    apart = mock.patch.object(services, "ConsolePopen", detached, create=True)
    with mock.patch.multiple(Node, create=True, **unused), minimal_agent, apart:  # type: ignore[call-overload]
        ray.init(
            "local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False,
            object_store_memory=256 << 20,
        )  # fmt: skip
