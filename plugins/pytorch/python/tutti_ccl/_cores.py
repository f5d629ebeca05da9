"""How many cores are a rank's own. Without a launcher, PyTorch gives each rank a thread for every core."""

import ctypes
import os
import zlib
from collections import Counter
from pathlib import Path

from ._native import Collective, Team, available_cores

_MASK_BYTES = 128
# A hash of the kernel's identity, and the affinity mask.
_ENTRY_BYTES = 4 + _MASK_BYTES


def own_cores(team: Team, size: int, timeout: float) -> int:
    """All ranks of the team call this together."""
    mask = sum(1 << core for core in os.sched_getaffinity(0) if core < 8 * _MASK_BYTES)
    kernel = zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes()).to_bytes(4, "little")
    own = ctypes.create_string_buffer(kernel + mask.to_bytes(_MASK_BYTES, "little"), _ENTRY_BYTES)
    everyone = ctypes.create_string_buffer(size * _ENTRY_BYTES)
    source, target = ((ctypes.addressof(side), len(side)) for side in (own, everyone))
    team.run(Collective("allgather"), source, target, 0, timeout)
    gathered = everyone.raw
    entries = (gathered[start : start + _ENTRY_BYTES] for start in range(0, len(gathered), _ENTRY_BYTES))
    masks = [int.from_bytes(entry[4:], "little") for entry in entries if entry.startswith(kernel)]
    return share(mask, masks, available_cores())


def share(own: int, masks: list[int], available: int) -> int:
    """Each core is divided among the ranks that may run on it, and a quota among all ranks of the host."""
    if available < own.bit_count():
        return max(1, available // len(masks))
    users = Counter(
        sum(mask >> core & 1 for mask in masks) for core in range(own.bit_length()) if own >> core & 1
    )
    return max(1, sum(cores // ranks for ranks, cores in users.items()))
