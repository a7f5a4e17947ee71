"""A rank's connection to the engine core."""

from __future__ import annotations

import threading
from collections import deque

import msgspec
import zmq

from tp_workers.processes import machine
from tp_workers.protocol.messages import Command, Reply, StoreEntry

HEARTBEAT = 1.0  # seconds between the empty messages that say a rank's process still runs


class TcpAddress(msgspec.Struct, frozen=True):
    """A TCP address. CURVE encrypts the traffic, and each side proves itself with a key made for this one group."""

    address: str
    server_key: bytes
    public_key: bytes
    secret_key: bytes

    def __repr__(self) -> str:
        return f"TcpAddress({self.address!r})"


class Endpoint(msgspec.Struct, frozen=True):
    """Where the engine core listens: a socket in its private folder for its own machine, and TCP for others."""

    machine: str
    ipc: str | None
    tcp: TcpAddress | None

    def connect(self, context: zmq.Context, identity: bytes) -> zmq.Socket:
        socket = context.socket(zmq.DEALER)
        socket.identity, socket.linger, socket.sndhwm, socket.rcvhwm = identity, 2000, 0, 0
        if self.ipc and (not self.tcp or self.machine == machine()):
            socket.connect(self.ipc)
            return socket
        assert self.tcp is not None
        socket.curve_serverkey = self.tcp.server_key
        socket.curve_publickey, socket.curve_secretkey = self.tcp.public_key, self.tcp.secret_key
        socket.ipv6, socket.tcp_keepalive, socket.tcp_keepalive_idle = "[" in self.tcp.address, 1, 60
        socket.connect(self.tcp.address)
        return socket


class WorkerChannel:
    """The rank's loop receives, and any thread may send. Sockets are named `<rank> in` and `<rank> out`."""

    def __init__(self, endpoint: Endpoint, rank: int, handshake: Reply) -> None:
        self._context = zmq.Context()
        self._inbox = endpoint.connect(self._context, b"%d in" % rank)
        self._outbox = endpoint.connect(self._context, b"%d out" % rank)
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._lock = threading.Lock()
        self._store: dict[str, bytes] = {}
        self._early: deque[Command] = deque()
        self._inbox.send(msgspec.msgpack.encode(handshake))  # from here on, the engine core can reach the inbox
        self._closed = threading.Event()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def send(self, reply: Reply) -> None:
        self._write(msgspec.msgpack.encode(reply))

    def receive(self) -> Command:
        while not self._early:
            self._read()
        return self._early.popleft()

    def post(self, key: str, value: bytes) -> None:
        self.send(StoreEntry(key, value))

    def wait_for(self, key: str) -> bytes:
        while key not in self._store:
            self._read()
        return self._store[key]

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._context.destroy()

    def _write(self, data: bytes) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._outbox.send(data)

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT):
            self._write(b"")

    def _read(self) -> None:
        command = self._decoder.decode(self._inbox.recv())
        if isinstance(command, StoreEntry):
            self._store[command.key] = command.value
        else:
            self._early.append(command)
