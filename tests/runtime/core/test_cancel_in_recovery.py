"""A cancel that comes while a request is on no ranks."""

import contextlib
import queue
from unittest import mock

from tests.support.faults import sabotage, strike
from tp_runtime import LLM, SamplingParams
from tp_runtime.core import supervisor
from tp_runtime.core.client import EngineCoreClient
from tp_runtime.core.supervisor import Supervisor
from tp_workers.protocol.messages import Forward


def test_a_cancel_holds_while_ranks_are_replaced_and_while_another_group_takes_over(ray_session, zoo, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 600)

    def cancel_on_the_way_to(owner, method):
        """The first group's rank dies in the request's first step, and the cancel comes as recovery calls `method`."""
        request = engine.make_request([1, 2], SamplingParams(max_tokens=50, ignore_eos=True), None)
        original, outputs = getattr(owner, method), queue.SimpleQueue()

        def cancel_first(*arguments, **named):
            engine.abort_requests([request])
            return original(*arguments, **named)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(owner, method, cancel_first))
            stack.enter_context(sabotage(lambda command: isinstance(command, Forward), lambda: strike(llm, 0)))
            stack.enter_context(mock.patch.object(engine.core_client._router, "choose", lambda _, loads: min(loads)))
            engine.add_requests([request], lambda _, output: outputs.put(output), streaming=True)
            assert str(outputs.get(timeout=120)) == "the request was cancelled"  # with no token before it
        assert [core.num_unfinished_requests for core in cores] == [0, 0]

    with LLM(zoo.model("llama"), data_parallel_size=2, engine="cpu", max_restarts=1) as llm:
        engine, cores = llm._engine, llm._engine.core_client.cores
        cancel_on_the_way_to(Supervisor, "start")
        assert (cores[0].num_restarts, cores[0].fatal_error) == (1, None)
        cancel_on_the_way_to(EngineCoreClient, "take_over")
        assert cores[0].fatal_error and cores[1].healthy
