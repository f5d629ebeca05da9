"""Collectives on CUDA tensors, which are ordered on streams and do not block the host."""

from __future__ import annotations

from datetime import timedelta

import torch
from torch import Tensor
from torch.futures import Future

from ._batch import Batch
from ._native import Operation, Team
from ._session import Session
from ._work import Work


class Streams:
    """A group's side stream on each device."""

    def __init__(self, session: Session, team: Team) -> None:
        self.session, self.team = session, team
        # A call's handle may have been waited for and dropped by the time that the call fails.
        self.failure: Exception | None = None
        self._sides: dict[torch.device, torch.cuda.Stream] = {}

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure:
            raise failure

    def launch(self, batch: Batch, results: list[Tensor], is_async: bool, timeout: float) -> StreamWork:
        self.raise_failure()
        stream = current = torch.cuda.current_stream(batch.device)
        if is_async:
            if batch.device not in self._sides:
                self._sides[batch.device] = torch.cuda.Stream(batch.device)  # type: ignore[no-untyped-call]
            stream = self._sides[batch.device]
            stream.wait_stream(current)
            # The copies that follow the call may still be queued when it lets go of the tensors.
            for tensor in batch.held:
                tensor.record_stream(stream)
        with torch.cuda.device(batch.device), torch.cuda.stream(stream):
            operations = [self.team.start(*step, timeout, stream.cuda_stream, batch) for step in batch.steps]
            batch.deliver()
        return StreamWork(self, operations, results, stream)


class StreamWork(Work):
    def __init__(
        self, streams: Streams, operations: list[Operation], results: list[Tensor], stream: torch.cuda.Stream
    ) -> None:
        self._streams, self._stream = streams, stream
        self._end = stream.record_event()
        super().__init__(streams.session, streams.team, operations, results, None)

    def _fail(self, error: Exception) -> None:
        self._error = self._streams.failure = error

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Makes the current stream wait. Only with a timeout does the host wait too."""
        if self.settle() or (timeout and timeout.total_seconds() > 0):
            try:
                super().wait(timeout)
            finally:
                if self._streams.failure is self._error:
                    self._streams.failure = None
        self.synchronize()
        return True

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._stream.device).wait_event(self._end)

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self.settle() and self._end.query()

    def get_future(self) -> Future[list[Tensor]]:
        """A future that is resolved already, and makes the streams of its users wait."""
        if self.settle() and self._error:
            return super().get_future()
        future: Future[list[Tensor]] = Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._results)
        return future
