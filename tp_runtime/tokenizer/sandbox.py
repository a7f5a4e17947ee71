"""Renders chat templates within limits of time and memory.

A template is a program, and an adapter may bring its own. Jinja's sandbox keeps it from Python's objects, but only a
process can be stopped in the middle of `9 ** 9 ** 9`. The model's own template is spared that for a short chat.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from tp_plugins.errors import RequestError, TpRuntimeError
from tp_runtime.tokenizer import template_process

MAX_MESSAGES = 32768
_MAX_SECONDS = 5.0
_SHORT_CHAT = 32 << 10  # characters of JSON
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}  # no threads, since it forks


class _Renderers:
    """A process for each thread that is rendering, so that nobody waits for another's template."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def render(self, job: bytes) -> str:
        connection = self._take()
        try:
            connection.send_bytes(job)
            reply = connection.recv_bytes()
        except (EOFError, OSError):
            limits = f"{_MAX_SECONDS:g} s of CPU time or {template_process.MAX_MEMORY >> 20} MiB of memory"
            raise RequestError(f"the chat template took more than {limits}") from None
        refused, reusable, text = reply[0], reply[1], reply[2:].decode(errors="surrogatepass")
        if reusable:
            self._idle.append(connection)
        if refused:
            raise RequestError(f"the chat template refused the conversation: {text}")
        return text

    def close(self) -> None:
        """Each process ends when its socket closes."""
        with self._lock:
            self._idle.clear()
            self._stop_parent()

    def _take(self) -> Connection:
        with self._lock:
            while self._idle:
                if not (connection := self._idle.pop()).poll():  # or it has died
                    return connection
            try:
                return self._fork()
            except (EOFError, OSError) as error:
                raise TpRuntimeError(f"cannot start a process to render the chat template: {error!r}") from error

    def _fork(self) -> Connection:
        if not self._parent or self._parent[0].poll() is not None:
            self._stop_parent()
            control, its_control = socket.socketpair()
            with its_control:
                command = [sys.executable, "-P", template_process.__file__]
                environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
                process = subprocess.Popen(command, stdin=its_control.fileno(), env=environment, start_new_session=True)
            self._parent = process, control
        ours, its = multiprocessing.Pipe()
        with its:
            socket.send_fds(self._parent[1], [b"."], [its.fileno()])
        ours.recv_bytes()
        return ours

    def _stop_parent(self) -> None:
        if self._parent:
            (process, control), self._parent = self._parent, None
            control.close()
            process.kill()
            process.wait()


_renderers = _Renderers()
_trusted: list[str | None] = []


@contextlib.contextmanager
def trusting(template: str | None) -> Iterator[None]:
    """For as long as a model is open, with its template."""
    _trusted.append(template)
    try:
        yield
    finally:
        _trusted.remove(template)
        if not _trusted:
            _renderers.close()


def render_template(tokenizer: Any, template: str, conversation: Sequence[Mapping[str, Any]], /, **given: Any) -> str:
    """The text that `apply_chat_template` of transformers' `tokenizer` gives. The arguments are plain data."""
    if len(conversation) > MAX_MESSAGES:
        raise RequestError(f"the conversation has {len(conversation)} messages, and the limit is {MAX_MESSAGES}")
    arguments = {**tokenizer.special_tokens_map, **given, "conversation": list(conversation)}
    try:
        encoded = json.dumps(arguments, default=_plain)
        if template in _trusted and len(encoded) <= _SHORT_CHAT:
            return tokenizer.apply_chat_template(chat_template=template, tokenize=False, **arguments)
    except Exception as error:  # a template may raise anything
        raise RequestError(f"the chat template refused the conversation: {error}") from error
    return _renderers.render(f"[{_MAX_SECONDS}, {json.dumps(template)}, {encoded}]".encode())


def _plain(value: Any) -> Any:
    """A message from Python may hold objects. A template sees their fields, or else the name of their type."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else f"<{type(value).__name__}>"
