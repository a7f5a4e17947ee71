"""Has one group's ranks give back their GPU memory, and take it again."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tp_plugins.errors import RankError, TpRuntimeError
from tp_runtime.core.supervisor import Supervisor
from tp_runtime.logger import log

_POLL_SECONDS = 0.05  # with no ranks to wait for


class Order(NamedTuple):
    sleep: bool  # or else wake up
    done: Future[None]


class Sleeper:
    """It belongs to the engine core's thread. Any thread may append to `orders`.

    Ranks that are lost in their sleep are not replaced until they are woken, since the GPUs are someone else's.
    """

    def __init__(self, supervisor: Supervisor, process_calls: Callable[[], None]) -> None:
        self._supervisor, self._process_calls = supervisor, process_calls
        self.orders: deque[Order] = deque()
        self.asleep = False
        self._lost: TpRuntimeError = RankError("the ranks were lost")

    def follow_orders(self) -> None:
        """For a group with no request and no step in flight. It returns when the ranks can run steps."""
        supervisor = self._supervisor
        while True:
            if self.orders:
                self._follow(self.orders[0])
                self.orders.popleft()
            elif supervisor.has_ranks:
                self._with_ranks(lambda: supervisor.group.receive(supervisor.options.step_timeout))
            else:
                supervisor.closing.wait(_POLL_SECONDS)
            if not self.asleep:
                return
            supervisor.check_open()
            self._process_calls()

    def back_off(self, seconds: float) -> None:
        """For a group that has given up, before it is tried again: wait so long, and for as long as it sleeps."""
        deadline = time.monotonic() + seconds
        while self.orders or self.asleep or time.monotonic() < deadline:
            if self.orders:
                self.asleep, done = self.orders.popleft()
                done.set_result(None)
            elif self._supervisor.closing.wait(_POLL_SECONDS):
                return

    def _follow(self, order: Order) -> None:
        supervisor = self._supervisor
        if order.sleep and not self.asleep:
            self.asleep = True
            self._with_ranks(lambda: supervisor.group.sleep(supervisor.check_open))
        elif self.asleep and not order.sleep:
            if error := self._wake_up():
                return order.done.set_exception(error)
            self.asleep = False
        order.done.set_result(None)

    def _wake_up(self) -> TpRuntimeError | None:
        """Gives the reason why it is still asleep."""
        supervisor = self._supervisor
        shortage = supervisor.has_ranks and self._with_ranks(lambda: supervisor.group.wake_up(supervisor.check_open))
        if supervisor.has_ranks:
            return TpRuntimeError(shortage) if shortage else None
        if not supervisor.max_restarts:
            self.asleep = False
            raise self._lost  # the group gives up, as it would have when awake
        log.warning("Replacing the ranks, because %s", self._lost)
        return supervisor.restart(probe=False)

    def _with_ranks(self, action: Callable[[], str | None]) -> str | None:
        try:
            return action()
        except TpRuntimeError as error:
            log.warning("The ranks are lost until wake_up(), because %s", error)
            self._lost = error
            self._supervisor.stop()
            return None
