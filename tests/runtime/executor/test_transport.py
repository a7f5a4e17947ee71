"""The channel between the driver and its ranks, with real sockets on the loopback."""

import contextlib

import msgspec
import pytest
import zmq
from msgspec.structs import replace
from zmq.utils.monitor import recv_monitor_message

from tp_runtime.executor.transport import DriverChannel, Wakeup
from tp_workers.protocol.channel import WorkerChannel
from tp_workers.protocol.messages import Handshake, InitializeCache

HELLO = Handshake("node", 1, "cpu")
REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


@contextlib.contextmanager
def driver_channel(folder, host):
    with contextlib.closing(Wakeup()) as wakeup, contextlib.closing(DriverChannel(folder, host, wakeup)) as driver:
        yield driver


def assert_a_rank_gets_through(driver, endpoint):
    with contextlib.closing(WorkerChannel(endpoint, 3, HELLO)) as worker:
        assert next(driver.receive(30)) == (3, msgspec.msgpack.encode(HELLO))
        driver.send(3, msgspec.msgpack.encode(InitializeCache(7, 7)))
        assert worker.receive() == InitializeCache(7, 7)


def test_one_machine_opens_no_port(tmp_path_factory):
    with driver_channel(tmp_path_factory.mktemp("s"), None) as driver:
        assert driver.endpoint.tcp is None
        assert_a_rank_gets_through(driver, driver.endpoint)


def test_a_folder_too_deep_for_a_socket_uses_the_loopback(tmp_path):
    (deep := tmp_path / ("x" * 120)).mkdir()
    with driver_channel(deep, None) as driver:
        assert driver.endpoint.tcp.address.startswith("tcp://127.0.0.1:")
        assert_a_rank_gets_through(driver, driver.endpoint)


@pytest.mark.parametrize("stranger", ["another key", "no key"])
def test_only_the_groups_key_gets_in_over_tcp(tmp_path, stranger):
    with driver_channel(tmp_path, "127.0.0.1") as driver:
        tcp = driver.endpoint.tcp
        with (
            zmq.Context() as context,
            context.socket(zmq.DEALER) as socket,
            socket.get_monitor_socket(REFUSALS) as news,
        ):
            socket.identity, socket.linger = b"0 in", 0
            if stranger == "another key":
                socket.curve_serverkey = tcp.server_key
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.connect(tcp.address)
            socket.send(b"hello")
            assert news.poll(30_000)
            assert recv_monitor_message(news)["event"] & REFUSALS
        assert not list(driver.receive(0.1))
        assert_a_rank_gets_through(driver, replace(driver.endpoint, machine="another"))
        assert tcp.secret_key.decode() not in repr(driver.endpoint)
