"""Finds the request that keeps ending the ranks, by letting the suspects run one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tp_runtime.core.request import Request

_CLEARANCE = 2  # tokens past the last one reported, since the fatal step may have been the second in flight


@dataclass(frozen=True)
class _Record:
    strikes: int  # failures in a row between which the request made no progress
    progress: int


def _progress(request: Request) -> int:
    return request.num_tokens + request.num_reported_prompt_logprobs


class Quarantine:
    """Stands before the scheduler. While a suspect is on trial, every request that has not been cleared waits here."""

    def __init__(self, max_restarts: int, batch: int) -> None:
        self._to_convict, self._to_suspect = max(max_restarts, 2), 2 if max_restarts > 2 else 1
        self._batch = batch
        self._records: dict[Request, _Record] = {}
        self._suspects: list[Request] = []  # they are among the held
        self._on_trial: Request | None = None
        self.held: dict[Request, None] = {}

    def hold(self, request: Request) -> None:
        self.held[request] = None

    def release(self) -> Iterator[Request]:
        """The requests that may go to the scheduler now."""
        if accused := self._on_trial:
            if not accused.is_finished and _progress(accused) < self._records[accused].progress + _CLEARANCE:
                return
            self._on_trial = None
        while self._suspects:
            if (suspect := self._suspects.pop(0)) in self.held:
                del self.held[suspect]
                self._on_trial = suspect
                yield suspect
                return
        if self._records and all(request.is_finished for request in self._records):
            self._records = {}
        if self.held:
            released, self.held = self.held, {}
            yield from released

    def ranks_lost(self, unfinished: Sequence[Request]) -> Request | None:
        """Take back the scheduler's requests, those that were running first. Gives the culprit, once it is known."""
        accused, self._on_trial = self._on_trial, None
        records = {request: self._records[request] for request in self._suspects}
        for request in unfinished[: self._batch]:
            before = self._records.get(request)
            stuck = before and before.progress == _progress(request)
            records[request] = _Record(before.strikes + 1 if before and stuck else 1, _progress(request))
        self._records = records
        self.held = dict.fromkeys(unfinished) | self.held
        suspects = [request for request in unfinished[: self._batch] if records[request].strikes >= self._to_suspect]
        self._suspects = sorted(suspects, key=lambda request: request is not accused) + self._suspects
        if accused and list(unfinished) == [accused] and records[accused].strikes >= self._to_convict:
            return accused
        return None
