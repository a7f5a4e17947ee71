"""The blocks of the KV cache."""

from __future__ import annotations

from tp_plugins.batch import PAGE
from tp_runtime.scheduling.request import Request


class Blocks:
    """Ranks run steps in order, so a block may be handed on while an earlier step that names it is still running."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(range(count - 1, -1, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, request: Request, tokens: int, spare: int = 0) -> bool:
        """Give the request room for `tokens` in all, if that leaves `spare` blocks."""
        needed = -(-tokens // PAGE) - len(request.blocks)
        if needed > 0 and needed + spare > len(self._free):
            return False
        request.blocks += [self._free.pop() for _ in range(needed)]
        return True

    def release(self, request: Request) -> None:
        self._free += reversed(request.blocks)
        request.blocks = []
