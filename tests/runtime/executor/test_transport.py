"""The link between nodes, with real sockets on the loopback."""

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
def switchboard(folder, host):
    with contextlib.closing(Wakeup()) as wakeup, contextlib.closing(DriverChannel(folder, host, wakeup)) as board:
        yield board


def assert_a_rank_gets_through(board, endpoint):
    with contextlib.closing(WorkerChannel(endpoint, 3, HELLO)) as link:
        assert next(board.receive(30)) == (3, msgspec.msgpack.encode(HELLO))
        board.send(3, msgspec.msgpack.encode(InitializeCache(7)))
        assert link.receive() == InitializeCache(7)


def test_one_machine_opens_no_port(tmp_path_factory):
    with switchboard(tmp_path_factory.mktemp("s"), None) as board:
        assert board.endpoint.tcp is None
        assert_a_rank_gets_through(board, board.endpoint)


def test_a_folder_too_deep_for_a_socket_uses_the_loopback(tmp_path):
    (deep := tmp_path / ("x" * 120)).mkdir()
    with switchboard(deep, None) as board:
        assert board.endpoint.tcp.address.startswith("tcp://127.0.0.1:")
        assert_a_rank_gets_through(board, board.endpoint)


@pytest.mark.parametrize("stranger", ["another key", "no key"])
def test_only_the_groups_key_opens_the_door(tmp_path, stranger):
    with switchboard(tmp_path, "127.0.0.1") as board:
        tcp = board.endpoint.tcp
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
        assert not list(board.receive(0.1))
        assert_a_rank_gets_through(board, replace(board.endpoint, machine="another"))
        assert tcp.secret_key.decode() not in repr(board.endpoint)
