"""A context with the work that is in flight on it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _native
from ._store import Allgather

if TYPE_CHECKING:
    from ._work import Work


class Session:
    """Groups share it, and the last one closes it.

    The context's thread moves data and never takes the GIL. The thread here does what needs it once
    a call has ended and nobody is waiting: it copies results into place and resolves futures.
    """

    def __init__(self, rank: int, size: int, allgather: Allgather) -> None:
        self.context = _native.Context(rank, size, allgather)
        self._pending: dict[int, Work] = {}
        self._tokens = itertools.count()
        self._finisher = threading.Thread(target=self._finish, name="tutti-futures", daemon=True)
        self._finisher.start()

    def adopt(self, work: Work, operations: Sequence[_native.Operation]) -> None:
        """Keeps `work` alive and moving until it has settled."""
        work.token = token = next(self._tokens)
        self._pending[token] = work
        for operation in operations:
            operation.hand_over(token)

    def forget(self, token: int) -> None:
        self._pending.pop(token, None)

    def pending_on(self, team: _native.Team) -> list[Work]:
        return [work for work in self._pending.copy().values() if work.team is team]

    def is_in_callback(self) -> bool:
        return threading.current_thread() is self._finisher

    def close(self) -> None:
        self.context.close()
        if not self.is_in_callback():
            self._finisher.join()

    def _finish(self) -> None:
        while tokens := self.context.next_ended():
            for token in tokens:
                self._settle(token)

    def _settle(self, token: int) -> None:
        # Not part of the loop, whose variable would keep the last work's tensors alive.
        if work := self._pending.get(token):
            work.settle()
