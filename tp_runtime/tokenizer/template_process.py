"""The program that renders chat templates for `sandbox.py`. It runs as a script, and imports nothing of ours.

For each socket that it is sent, it forks a renderer. So one that passes a limit and dies is replaced in milliseconds.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any

import psutil

MAX_MEMORY = 512 << 20
MAX_PROMPT_BYTES = 32 << 20
_MAX_GROWTH = 64 << 20  # a compiled template stays cached, and must not use up the memory of the next one


def _render_each(connection: Connection, tokenizer: Any) -> None:
    """A reply is a byte that says whether it is an error, a byte that says whether to send more jobs, and the text."""
    process = psutil.Process()
    full = process.memory_info().vms + _MAX_GROWTH
    resource.setrlimit(resource.RLIMIT_AS, (full + MAX_MEMORY, full + MAX_MEMORY))
    while True:
        seconds, template, arguments = json.loads(connection.recv_bytes())
        signal.setitimer(signal.ITIMER_PROF, seconds)  # it counts CPU time, and its signal kills
        try:
            text = tokenizer.apply_chat_template(chat_template=template, tokenize=False, **arguments)
            refused, reply = False, text.encode(errors="surrogatepass")
            if len(reply) > MAX_PROMPT_BYTES:
                raise ValueError(f"it made more than {MAX_PROMPT_BYTES >> 20} MiB of text")
        except MemoryError:
            return
        except Exception as error:  # a template may raise anything
            refused, reply = True, str(error)[:1000].encode(errors="surrogatepass")
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send_bytes(bytes([refused, process.memory_info().vms < full]) + reply)


def _main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would take seconds to import it
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    tokenizer, control = PreTrainedTokenizerBase(), socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if not os.fork():
                try:
                    control.close()
                    connection.send_bytes(b"")
                    _render_each(connection, tokenizer)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _main()
