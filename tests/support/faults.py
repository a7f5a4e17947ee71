"""Faults at a chosen point of a run, and the work that must come through them unchanged."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec
import psutil

from tp_runtime import SamplingParams
from tp_runtime.executor.transport import DriverChannel
from tp_workers.protocol.adapter_messages import Stage
from tp_workers.protocol.messages import Command, Forward

_DECODER = msgspec.msgpack.Decoder(Command)
PHASES = {
    "prefill": lambda command: (
        isinstance(command, Forward)
        and any(
            start and count > 1
            for start, count in zip(command.sequences.num_computed_tokens, command.sequences.query_lens, strict=True)
        )
    ),
    "decode": lambda command: (
        isinstance(command, Forward) and max(command.sequences.query_lens) == 1 and len(command.logits_indices) > 1
    ),
    "adapter load": lambda command: isinstance(command, Stage),
}


@contextlib.contextmanager
def sabotage(when, fault, rank=0, times=1):
    """Call `fault()` just after `rank` is sent a command for which `when` holds. Gives the list of those commands."""
    send, seen = DriverChannel.send, []

    def send_and_strike(channel, to, data):
        send(channel, to, data)
        if to == rank and len(seen) < times and when(command := _DECODER.decode(data)):
            seen.append(command)
            fault()

    with mock.patch.object(DriverChannel, "send", send_and_strike):
        yield seen


def strike(llm, rank, signal_number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(llm.ranks()[rank].pid, signal_number)


def running(pids):
    """Those of the processes that still exist, other than as zombies."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def workload(llm, adapters, salt=0, tokens=8):
    """Greedy, seeded and penalised requests with and without adapters, one of them streamed. Gives their tokens.

    A new `salt` gives prompts that the prefix cache has not seen.
    """
    prompts = [[(salt * 31 + length + 7 * index) % 256 for index in range(length)] for length in (3, 70, 21, 110, 9)]
    common = dict(max_tokens=tokens, ignore_eos=True)
    params = [
        SamplingParams(temperature=0, **common),
        SamplingParams(temperature=1, seed=1, **common),
        SamplingParams(temperature=0, repetition_penalty=1.3, **common),
        SamplingParams(temperature=0.8, top_p=0.9, seed=2, prompt_logprobs=0, **common),
        SamplingParams(temperature=1, seed=3, **common),
    ]
    names = [[None, *adapters][index % (len(adapters) + 1)] for index in range(len(prompts))]
    with ThreadPoolExecutor(1) as pool:
        streamed = pool.submit(lambda: list(llm.stream(prompts[-1], params[-1], names[-1])))
        answers = llm.generate(prompts[:-1], params[:-1], names[:-1])
    parts = streamed.result()
    return {
        "tokens": [answer.token_ids for answer in answers] + [[token for part in parts for token in part.token_ids]],
        "texts": [answer.text for answer in answers] + ["".join(part.text for part in parts)],
        "scored": len(answers[3].prompt_logprobs),
    }
