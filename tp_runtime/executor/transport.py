"""The engine core's end of its connections to the ranks."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from tp_plugins.errors import ConfigError, RankError
from tp_workers.processes import machine, restore_folder
from tp_workers.protocol.channel import Endpoint, TcpAddress


class Wakeup:
    """Wakes the thread that polls it, from any other."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def set(self) -> None:
        with contextlib.suppress(OSError):  # it is set already, or closed
            self._writer.send(b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class _KeyCheck:
    """Admits the holders of one key."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, domain: str, key: bytes) -> bool:
        return secrets.compare_digest(key, self._key)


class DriverChannel:
    """One socket with an address and keys of its own, so that the ranks of an earlier group cannot reach it."""

    def __init__(self, folder: Path, host: str | None, wakeup: Wakeup) -> None:
        self._wakeup = wakeup
        with contextlib.ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            path = folder / secrets.token_hex(4)
            ipc = f"ipc://{path}" if len(os.fsencode(path)) <= zmq.IPC_PATH_MAX_LEN else None
            host = host or (None if ipc else "127.0.0.1")
            if host:
                authenticator = ThreadAuthenticator(context)
                authenticator.start()
                stack.callback(authenticator.stop)
            self._socket = stack.enter_context(context.socket(zmq.ROUTER))
            self._socket.linger = self._socket.sndhwm = self._socket.rcvhwm = 0
            if ipc:
                try:
                    restore_folder(folder)
                    self._socket.bind(ipc)  # before the keys are set, so the folder's permissions alone protect it
                except (OSError, zmq.ZMQError) as error:
                    raise RankError(f"the driver cannot make a socket in {folder}: {error}") from error
                stack.callback(path.unlink, missing_ok=True)
            self.endpoint = Endpoint(machine(), ipc, self._listen_on_tcp(host, authenticator) if host else None)
            self.close = stack.pop_all().close
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(wakeup.fileno(), zmq.POLLIN)

    def send(self, rank: int, data: bytes) -> None:
        self._socket.send_multipart([b"%d in" % rank, data])

    def receive(self, timeout: float) -> Iterator[tuple[int, bytes]]:
        """Wait for a message or the wakeup, and give what has come, with each sender's rank."""
        if self._wakeup.fileno() in dict(self._poller.poll(int(1000 * timeout))):
            self._wakeup.clear()
        while self._socket.poll(0):
            sender, data = self._socket.recv_multipart()
            yield int(sender.split()[0]), data

    def _listen_on_tcp(self, host: str, authenticator: ThreadAuthenticator) -> TcpAddress:
        (server_key, server_secret), (public_key, secret_key) = zmq.curve_keypair(), zmq.curve_keypair()
        authenticator.configure_curve_callback(credentials_provider=_KeyCheck(public_key))
        self._socket.curve_secretkey, self._socket.curve_server = server_secret, True
        try:
            self._socket.ipv6 = ipaddress.ip_address(host).version == 6
            interface = host = f"[{host}]" if self._socket.ipv6 else host
        except ValueError:
            interface = "127.0.0.1" if host == "localhost" else "*"  # others may resolve a name differently
        try:
            self._socket.bind(f"tcp://{interface}:*")
        except zmq.ZMQError as error:
            raise ConfigError(
                f"the driver cannot listen on {host}; run it on a node of the cluster: {error}"
            ) from error
        port = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        return TcpAddress(f"tcp://{host}:{port}", server_key, public_key, secret_key)
