"""The handles of calls."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable
from torch.futures import Future

from ._native import Operation, Team
from ._session import Session

_JOIN_IN_SECONDS = 0.5


def seconds(timeout: timedelta | None, default: float) -> float:
    """PyTorch writes "no timeout" as None, as 0 and as -1 ms."""
    given = timeout.total_seconds() if timeout else 0
    return given if given > 0 else default


class Finished(dist.Work):
    """A call that has succeeded."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._results)
        return future


class Work(Finished):
    """Operations in flight. It *settles* once all have ended, and `deliver` has put the results in place."""

    token = -1
    is_message = False
    _has_settled = False
    _error: Exception | None = None
    _source: int | None = None
    _promise: Future[Exception | None] | None = None

    def __init__(
        self,
        session: Session,
        team: Team,
        operations: list[Operation],
        results: list[Tensor],
        deliver: Callable[[], None] | None,
    ) -> None:
        super().__init__(results)
        self.team = team
        self._session, self._operations, self._deliver = session, operations, deliver
        self._lock = threading.Lock()
        if not self.settle():
            session.adopt(self, operations)

    def settle(self) -> bool:
        """Settles it if it can, and says whether it has."""
        for operation in self._operations:
            if not operation.has_ended():
                return False
        with self._lock:
            if self._has_settled:
                return True
            try:
                for operation in self._operations:
                    self._source = operation.result()
                if self._deliver:
                    self._deliver()
            except Exception as error:  # noqa: BLE001 (it is raised to whoever waits)
                self._fail(error.with_traceback(None))
            self._has_settled, self._operations, self._deliver = True, [], None
        self._session.forget(self.token)
        if self._promise:
            self._promise.set_result(self._error)
        return True

    def _fail(self, error: Exception) -> None:
        self._error = error

    def block(self, limit: float = math.inf) -> bool:
        """Makes progress on this thread for up to `limit` seconds, and says whether it has settled."""
        deadline = time.monotonic() + limit
        for operation in self._operations:
            operation.wait(deadline - time.monotonic())
        return self.settle()

    def stop(self, reason: str) -> None:
        for operation in self._operations:
            operation.stop(reason)
        self.settle()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._has_settled and not self.block(seconds(timeout, math.inf)):
            raise dist.DistBackendError(f"Tutti: the wait timed out after {timeout}; the call goes on")
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self.settle()

    def exception(self) -> Exception | None:
        return self._error

    def source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError("Tutti: only a receive that has completed has a source")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        # A callback may wait for this future, on the only thread that would resolve it.
        if self._session.is_in_callback():
            self.block()
        with self._lock:
            if self._has_settled:
                if not self._error:
                    return super().get_future()
                promise: Future[Exception | None] = Future()
                promise.set_result(self._error)
            else:
                promise = self._promise = self._promise or Future()
                self._session.context.hurry()
                self._join_in_after_backward()
        results = self._results

        # DDP crashes on a future that was failed with `set_exception`, but not on one that raises.
        def unwrap(settled: Future[Exception | None]) -> list[Tensor]:
            if error := settled.value():
                raise error
            return results

        return promise.then(unwrap)

    def _join_in_after_backward(self) -> None:
        """Has the thread that runs a backward pass make progress itself once the pass is over.

        DDP would only put it to sleep on the future, and the ranks' progress threads, which wake on
        whichever core, are much slower. The limit is for a caller that does not mean to wait.
        """

        def join_in() -> None:
            self.block(_JOIN_IN_SECONDS)

        if not self.is_message and torch._C._current_graph_task_id() != -1:
            Variable._execution_engine.queue_callback(join_in)


class Joined(Finished):
    """Several calls as one."""

    def __init__(self, parts: list[Finished]) -> None:
        super().__init__([tensor for part in parts for tensor in part.result()])
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> Exception | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def get_future(self) -> Future[list[Tensor]]:
        futures: list[Future[Any]] = [part.get_future() for part in self._parts]
        together = torch.futures.collect_all(futures)
        return together.then(lambda _: [tensor for future in futures for tensor in future.wait()])
