"""The link between nodes, with real sockets on the loopback."""

import contextlib

import msgspec
import pytest
import zmq
from msgspec.structs import replace
from zmq.utils.monitor import recv_monitor_message

from tp_runtime.executor.transport import Bell, Switchboard
from tp_workers.protocol.channel import Link
from tp_workers.protocol.messages import Allocate, Hello

HELLO = Hello("node", 1, "cpu")
REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


@contextlib.contextmanager
def switchboard(folder, host):
    with contextlib.closing(Bell()) as bell, contextlib.closing(Switchboard(folder, host, bell)) as board:
        yield board


def assert_a_rank_gets_through(board, endpoint):
    with contextlib.closing(Link(endpoint, 3, HELLO)) as link:
        assert next(board.receive(30)) == (3, msgspec.msgpack.encode(HELLO))
        board.send(3, msgspec.msgpack.encode(Allocate(7)))
        assert link.receive() == Allocate(7)


def test_one_machine_opens_no_port(tmp_path_factory):
    with switchboard(tmp_path_factory.mktemp("s"), None) as board:
        assert board.endpoint.door is None
        assert_a_rank_gets_through(board, board.endpoint)


def test_a_folder_too_deep_for_a_socket_uses_the_loopback(tmp_path):
    (deep := tmp_path / ("x" * 120)).mkdir()
    with switchboard(deep, None) as board:
        assert board.endpoint.door.address.startswith("tcp://127.0.0.1:")
        assert_a_rank_gets_through(board, board.endpoint)


@pytest.mark.parametrize("stranger", ["another key", "no key"])
def test_only_the_groups_key_opens_the_door(tmp_path, stranger):
    with switchboard(tmp_path, "127.0.0.1") as board:
        door = board.endpoint.door
        with (
            zmq.Context() as context,
            context.socket(zmq.DEALER) as socket,
            socket.get_monitor_socket(REFUSALS) as news,
        ):
            socket.identity, socket.linger = b"0 in", 0
            if stranger == "another key":
                socket.curve_serverkey = door.server_key
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.connect(door.address)
            socket.send(b"hello")
            assert news.poll(30_000)
            assert recv_monitor_message(news)["event"] & REFUSALS
        assert not list(board.receive(0.1))
        assert_a_rank_gets_through(board, replace(board.endpoint, machine="another"))
        assert door.secret_key.decode() not in repr(board.endpoint)
