"""Calls on raw memory. Times are in seconds, and a failure raises `torch.distributed.DistBackendError`.

A block is an address and a length in bytes. A side is one block, or a list with one for each rank.
An operation holds its `owner`, which must hold the memory.
"""

from typing import TypeAlias, final

from ._store import Allgather

_Block: TypeAlias = tuple[int, int]
_Side: TypeAlias = _Block | list[_Block]

@final
class Collective:
    def __new__(cls, kind: str, reduction: tuple[str, str] | None = None) -> Collective:
        """Takes Tutti's names of a collective, and of a reduction's datatype and operation."""

@final
class Context:
    def __new__(cls, rank: int, size: int, allgather: Allgather) -> Context: ...
    def team(self, members: list[int], rank: int, identity: int) -> Team: ...
    def hurry(self) -> None:
        """Wakes the progress thread."""
    def next_ended(self) -> list[int]:
        """Sleeps until operations have ended unseen, and gives their tokens; or none once closed."""
    def close(self) -> None: ...

@final
class Memory:
    def __new__(cls, length: int) -> Memory:
        """Allocates zeroed bytes of zero-copy memory for as long as it lives, or raises `MemoryError`."""
    @property
    def address(self) -> int: ...

@final
class Team:
    def run(self, collective: Collective, input: _Side, output: _Side, root: int, timeout: float) -> None:
        """Runs a call on host memory to its end. If a signal handler raises, the call is given up."""
    def start(
        self,
        collective: Collective,
        input: _Side,
        output: _Side,
        root: int,
        timeout: float,
        stream: int | None,
        owner: object,
    ) -> Operation:
        """Starts a call on host memory, or on CUDA memory at the end of `stream`."""
    def send(
        self, data: _Block, is_cuda: bool, peer: int, tag: int, timeout: float, owner: object
    ) -> Operation: ...
    def receive(
        self, data: _Block, is_cuda: bool, peer: int | None, tag: int, timeout: float, owner: object
    ) -> Operation: ...
    def destroy(self) -> None: ...

@final
class Operation:
    def has_ended(self) -> bool: ...
    def wait(self, seconds: float) -> bool:
        """Makes progress, and says whether it ended in time."""
    def result(self) -> int | None:
        """Raises its failure, or gives the sender of a message."""
    def hand_over(self, token: int) -> None:
        """Leaves it to the progress thread, which reports `token` if nobody else sees it end."""
    def stop(self, reason: str) -> None: ...
