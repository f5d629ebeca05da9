#!/usr/bin/env python3
"""Times whole jobs that do nothing, in turns under each MPI alone and under `tutti run --mpi`."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import peers
from peers import Launcher, Word, note, row

PROGRAMS: dict[str, list[str]] = {"Empty": [], "One barrier": ["barrier"]}


def measure(alone: Launcher, prefix: Path, program: list[Word], turns: int) -> list[str]:
    launchers = {"the MPI": alone, "Tutti": alone.with_tutti(prefix)}
    times: dict[str, list[float]] = {side: [] for side in launchers}
    for side in peers.in_turns(list(launchers), turns, quiet=True):
        start = time.monotonic()
        output = launchers[side].run(side, *program, timeout=60)
        times[side].append(1e3 * (time.monotonic() - start))
        if side == "Tutti" and peers.served(output) is None:
            sys.exit(f"{output}\nthe job did not reach Tutti")
    low, growth, high = statistics.quantiles(after - before for before, after in zip(*times.values()))
    medians = (f"{statistics.median(side):.0f}" for side in times.values())
    return [*medians, f"{growth:+.1f}", f"{low:+.1f} to {high:+.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=peers.installed_tree, help="where a release build is installed")
    parser.add_argument("--under", choices=peers.TITLES, help="use only this MPI")
    parser.add_argument("--ranks", type=peers.positive, default=2, help="processes in a job (2)")
    parser.add_argument("--turns", type=peers.positive, default=15, help="runs of each side (15)")
    arguments = parser.parse_args()
    if arguments.turns < 3:
        parser.error("quartiles take at least 3 turns")
    print(f"{arguments.ranks} ranks, the medians of {arguments.turns} turns.\n")
    row("MPI", "Program", "Alone (ms)", "With Tutti (ms)", "Growth (ms)", "Its quartiles")
    row("---", "---", *["---:"] * 4)
    with tempfile.TemporaryDirectory() as directory:
        for peer in [arguments.under] if arguments.under else peers.TITLES:
            if not peers.can_fetch(peer):
                note(f"{peers.TITLES[peer]} is left out: it could not be fetched")
                continue
            mpi = peers.fetch(peer)
            program = peers.build_program("empty", mpi, Path(directory))
            alone = peers.on_this_host(peer, mpi, arguments.ranks)
            for title, options in PROGRAMS.items():
                row(
                    peers.TITLES[peer],
                    title,
                    *measure(alone, arguments.prefix, [program, *options], arguments.turns),
                )


if __name__ == "__main__":
    peers.run_main(main)
