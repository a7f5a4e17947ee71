"""A rank's connection to the coordinator."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass

import msgspec
import zmq

from tp_workers.messages import Command, Note, Reply


@dataclass(frozen=True)
class Endpoint:
    """Where the coordinator listens."""

    address: str

    def connect(self, context: zmq.Context, identity: bytes) -> zmq.Socket:
        socket = context.socket(zmq.DEALER)
        socket.identity, socket.linger, socket.sndhwm, socket.rcvhwm = identity, 2000, 0, 0
        socket.connect(self.address)
        return socket


class Link:
    """The rank's loop receives, and any thread may send. Sockets are named `<rank> in` and `<rank> out`."""

    def __init__(self, endpoint: Endpoint, rank: int, hello: Reply) -> None:
        self._context = zmq.Context()
        self._inbox = endpoint.connect(self._context, b"%d in" % rank)
        self._outbox = endpoint.connect(self._context, b"%d out" % rank)
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._lock = threading.Lock()
        self._notes: dict[str, bytes] = {}
        self._early: deque[Command] = deque()
        self._inbox.send(msgspec.msgpack.encode(hello))  # from here on, the coordinator can reach the inbox

    def send(self, reply: Reply) -> None:
        with self._lock:
            self._outbox.send(msgspec.msgpack.encode(reply))

    def receive(self) -> Command:
        while not self._early:
            self._read()
        return self._early.popleft()

    def post(self, key: str, value: bytes) -> None:
        self.send(Note(key, value))

    def wait_for(self, key: str) -> bytes:
        while key not in self._notes:
            self._read()
        return self._notes[key]

    def close(self) -> None:
        with self._lock:
            self._context.destroy()

    def _read(self) -> None:
        command = self._decoder.decode(self._inbox.recv())
        if isinstance(command, Note):
            self._notes[command.key] = command.value
        else:
            self._early.append(command)
