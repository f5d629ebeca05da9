"""The order in which CUDA calls use streams and events.

These run on doubles of `torch.cuda` and of the native team. They show what is asked for and in which
order, and nothing of what a GPU then does.
"""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tutti_ccl._streams import Streams


@pytest.fixture
def log() -> Iterator[Any]:
    """The doubles are its attributes, so it records all their calls in order."""
    log = mock.Mock()
    log.current.cuda_stream, log.side.cuda_stream = 1, 2
    log.batch.held, log.batch.steps = [log.tensor], [("allreduce", "in", "out", 0)]
    log.operation = log.team.start.return_value
    log.operation.has_ended.return_value = False

    @contextlib.contextmanager
    def on(stream: Any) -> Iterator[None]:
        stream.enter()
        yield
        stream.leave()

    with mock.patch.multiple(
        torch.cuda,
        device=contextlib.nullcontext,
        current_stream=lambda _: log.current,
        Stream=lambda _: log.side,
        stream=on,
    ):
        yield log


def calls(log: Any) -> list[str]:
    names = [name for name, _, _ in log.mock_calls if "has_ended" not in name]
    log.reset_mock()
    return names


def test_an_asynchronous_call_runs_on_the_side_stream(log: Any) -> None:
    work = Streams(log.session, log.team).launch(log.batch, [], True, 9)
    log.side.wait_stream.assert_called_once_with(log.current)
    log.tensor.record_stream.assert_called_once_with(log.side)
    log.team.start.assert_called_once_with("allreduce", "in", "out", 0, 9, 2, log.batch)
    assert calls(log) == [
        *("side.wait_stream", "tensor.record_stream", "side.enter", "team.start", "batch.deliver"),
        *("side.leave", "side.record_event", "session.adopt"),
    ]
    work.wait()
    log.current.wait_event.assert_called_once_with(log.side.record_event.return_value)
    assert calls(log) == ["current.wait_event"]
    with pytest.raises(dist.DistBackendError, match="the wait timed out"):
        work.wait(timedelta(seconds=1))


def test_a_blocking_call_runs_on_the_current_stream(log: Any) -> None:
    Streams(log.session, log.team).launch(log.batch, [], False, 9)
    log.team.start.assert_called_once_with("allreduce", "in", "out", 0, 9, 1, log.batch)
    assert calls(log) == [
        *("current.enter", "team.start", "batch.deliver", "current.leave"),
        *("current.record_event", "session.adopt"),
    ]


def test_a_failure_after_the_wait_is_raised_by_the_next_call(log: Any) -> None:
    streams = Streams(log.session, log.team)
    work = streams.launch(log.batch, [], False, 9)
    work.wait()
    log.operation.has_ended.return_value = True
    log.operation.result.side_effect = dist.DistBackendError("rank 1 died")
    work.settle()
    with pytest.raises(dist.DistBackendError, match="rank 1 died"):
        streams.launch(log.batch, [], False, 9)
