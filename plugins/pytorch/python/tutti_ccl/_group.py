"""A process group's life and identity, its messages, and how it launches a batch."""

from __future__ import annotations

import os
import time
import zlib
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._batch import NOTHING, Batch, block
from ._native import Collective, Operation
from ._session import Session
from ._store import Allgather
from ._streams import Streams
from ._work import Finished, Joined, Work, seconds

BARRIER = Collective("barrier")
# How many seconds unfinished work may delay a group's end.
_GRACE = 5.0

_live: list[Group] = []


def shut_down_all() -> None:
    deadline = time.monotonic() + _GRACE
    for group in _live[::-1]:
        group._end("the process is exiting", deadline - time.monotonic())


def only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"Tutti takes one tensor or list for each call, not {len(tensors)}")
    return tensors[0]


class Group(dist.ProcessGroup):
    def __init__(self, options: Any) -> None:
        rank, size, members = options.group_rank, options.group_size, options.global_ranks_in_group
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._rank, self._size, self._store = rank, size, options.store
        self._name, self._description = options.group_id, ""
        self._timeout = seconds(options.timeout, float("inf"))
        self._is_world, self._pid = not members, os.getpid()
        self._coalesced: list[Finished] | None = None

        world = next((group for group in _live if group._is_world and members), None)
        if world:
            self._session: Session = world._session
        else:
            self._session = Session(rank, size, Allgather(self._store, rank, size, options.timeout))
            members = list(range(size))
        try:
            self._team = self._session.context.team(members, rank, zlib.crc32(self._name.encode()))
            if not world:
                # The rank that hosts the store must not exit while others still read it.
                self._team.run(BARRIER, NOTHING, NOTHING, 0, self._timeout)
        except BaseException:
            self._leave_session()
            raise
        self._streams = Streams(self._session, self._team)
        _live.append(self)

    def shutdown(self) -> None:
        self._end("the group was destroyed", _GRACE)

    def abort(self) -> None:
        self._end("the group was aborted", 0)

    def _end(self, reason: str, grace: float) -> None:
        # A forked child must leave its parent's connections alone.
        if self not in _live or self._pid != os.getpid():
            return
        _live.remove(self)
        pending, deadline = self._session.pending_on(self._team), time.monotonic() + grace
        try:
            for work in pending:
                work.block(deadline - time.monotonic())
        finally:
            for work in pending:
                work.stop(reason)
            self._team.destroy()
            self._leave_session()

    def _leave_session(self) -> None:
        if not any(group._session is self._session for group in _live):
            self._session.close()

    def _launch(self, batch: Batch, results: list[Tensor], opts: Any) -> Finished:
        is_async, timeout = True, self._timeout
        if opts is not None:
            is_async, timeout = opts.asyncOp, seconds(opts.timeout, timeout)
        if batch.device.type == "cuda":
            return self._note(self._streams.launch(batch, results, is_async, timeout))
        if is_async:
            operations = [self._team.start(*step, timeout, None, batch) for step in batch.steps]
            return self._note(Work(self._session, self._team, operations, results, batch.deliver))
        for step in batch.steps:
            self._team.run(*step, timeout)
        batch.deliver()
        return Finished(results)

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Finished:
        parts, self._coalesced = self._coalesced, None
        return Joined(parts or [])

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        batch = Batch(tensors)
        data, is_cuda = block(batch.input(only(tensors))), self._prepare_message(batch, tag)
        operation = self._team.send(data, is_cuda, dstRank, tag, self._timeout, batch)
        return self._message(operation, batch, tensors, is_cuda)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Work:
        batch = Batch(tensors)
        data, is_cuda = block(batch.output(only(tensors))), self._prepare_message(batch, tag)
        operation = self._team.receive(data, is_cuda, srcRank, tag, self._timeout, batch)
        return self._message(operation, batch, tensors, is_cuda)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _prepare_message(self, batch: Batch, tag: int) -> bool:
        """Says whether the message is on a GPU, and if so waits on the host for the current stream.

        On a stream, a send would hold back the receive behind it, and an exchange would deadlock.
        """
        if not 0 <= tag < 1 << 32:
            raise ValueError(f"a tag is from 0 to {(1 << 32) - 1}, not {tag}")
        if batch.device.type != "cuda":
            return False
        torch.cuda.current_stream(batch.device).synchronize()
        self._streams.raise_failure()
        return True

    def _message(self, operation: Operation, batch: Batch, tensors: list[Tensor], is_cuda: bool) -> Work:
        def deliver_on_gpu() -> None:
            batch.deliver()
            torch.cuda.current_stream(batch.device).synchronize()

        deliver = deliver_on_gpu if is_cuda and batch.has_stand_ins() else batch.deliver
        work = Work(self._session, self._team, [operation], tensors, deliver)
        work.is_message = True
        return self._note(work)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout, float("inf"))

    # PyTorch keeps the rest in a C++ backend, which a group written in Python cannot have.

    def getBackendName(self) -> str:
        return "tutti"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        # Newer releases attach a flight recorder to a new group that has devices, and fail to for this one.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(supports_splitting=False, supports_coalescing=False)
