#!/usr/bin/env python3
"""Times unmodified applications under conda-forge's Open MPI, in turns with and without Tutti.

It checks their results, and prints the time inside collectives and that of the whole job.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import peers
from peers import Launcher, Word, note, row

INPUTS = peers.HERE / "apps"
TIMEOUT = 600
ALONE, TUTTI = "Open MPI", "Tutti"


@dataclass
class Application:
    title: str
    command: list[Word]
    # Finds the number that every run must give. It is missing from the output of a run that went wrong.
    answer: str


ENERGY = r"(?m)^! +total energy += +(\S+) Ry"
CHECKSUM = r"checksum (\S+)"
APPLICATIONS = {
    "qe": Application(
        "Quantum ESPRESSO, no pools (stress case)", ["pw.x", "-nk", "1", "-in", INPUTS / "silicon.pw"], ENERGY
    ),
    "qe-pools": Application(
        "Quantum ESPRESSO, 2 pools", ["pw.x", "-nk", "2", "-in", INPUTS / "silicon.pw"], ENERGY
    ),
    "petsc": Application(
        "PETSc CG, 32² unknowns (stress case)", ["python", INPUTS / "poisson.py", "32", "1000"], CHECKSUM
    ),
    "petsc-large": Application(
        "PETSc CG, 256² unknowns", ["python", INPUTS / "poisson.py", "256", "4"], CHECKSUM
    ),
    "fft": Application("mpi4py-fft, 64³", ["python", INPUTS / "transform.py", "64", "500"], CHECKSUM),
}


@dataclass
class Run:
    seconds: float
    # By collective, as means over the ranks.
    calls: dict[str, float]
    inside: dict[str, float]
    answer: float
    served: tuple[int, int] | None


def run_once(application: Application, launcher: Launcher, ranks: int, apps: Path, directory: Path) -> Run:
    program, *arguments = application.command
    with tempfile.TemporaryDirectory(dir=directory) as name:
        start = time.monotonic()
        output = launcher.run(
            application.title, apps / "bin" / program, *arguments, timeout=TIMEOUT, cwd=Path(name)
        )
        seconds = time.monotonic() - start
        reports = [path.read_text() for path in Path(name).glob("timer.*")]
    if len(reports) != ranks:
        sys.exit(f"{application.title}: the timer saw the collectives of {len(reports)} of {ranks} ranks")
    if not (answer := re.search(application.answer, output)):
        sys.exit(f"{output[-3000:]}\n{application.title} gave no result")
    run = Run(seconds, defaultdict(float), defaultdict(float), float(answer[1]), peers.served(output))
    for collective, calls, inside in map(str.split, "".join(reports).splitlines()):
        run.calls[collective] += int(calls) / ranks
        run.inside[collective] += float(inside) / ranks
    return run


def check(application: Application, runs: dict[str, list[Run]]) -> None:
    expected = runs[ALONE][0].answer
    for side, turns in runs.items():
        for run in turns:
            # Sums in another order change the last digits.
            if not math.isclose(run.answer, expected, rel_tol=1e-8):
                sys.exit(f"{application.title} gave {run.answer} on {side}, and {expected} on {ALONE}")
    if not all(run.served and run.served[0] for run in runs[TUTTI]):
        sys.exit(f"Tutti served no call of {application.title}, so the times would not be Tutti's")


def compared(alone: list[float], tutti: list[float], digits: int) -> list[str]:
    """Each side's median and range, and the ratio of the medians."""
    cells = [
        f"{statistics.median(side):,.{digits}f} ({min(side):,.{digits}f}–{max(side):,.{digits}f})"
        for side in (alone, tutti)
    ]
    ratio = f"{statistics.median(alone) / statistics.median(tutti):.2f}"
    is_clear = len(alone) > 2 and (max(tutti) < min(alone) or max(alone) < min(tutti))
    return [*cells, ratio if is_clear else f"({ratio})"]


def print_totals(results: dict[str, dict[str, list[Run]]]) -> None:
    row(
        "Program",
        *(f"In collectives, {side} (ms)" for side in (ALONE, TUTTI)),
        "Ratio",
        *(f"Whole job, {side} (s)" for side in (ALONE, TUTTI)),
        "Ratio",
        "Calls served",
    )
    row("---", *["---:"] * 7)
    for title, runs in results.items():
        inside = [[1e3 * sum(run.inside.values()) for run in runs[side]] for side in (ALONE, TUTTI)]
        whole = [[run.seconds for run in runs[side]] for side in (ALONE, TUTTI)]
        served, calls = runs[TUTTI][0].served or (0, 0)
        row(
            title,
            *compared(inside[0], inside[1], 0),
            *compared(whole[0], whole[1], 2),
            f"{served:,} of {calls:,}",
        )


def print_profile(results: dict[str, dict[str, list[Run]]]) -> None:
    row(
        "Program",
        "Collective",
        *(f"Calls, {side}" for side in (ALONE, TUTTI)),
        f"{ALONE} (ms)",
        f"{TUTTI} (ms)",
        "Ratio",
    )
    row("---", "---", *["---:"] * 5)
    for title, runs in results.items():
        both = runs[ALONE] + runs[TUTTI]
        for collective in sorted(runs[ALONE][0].calls):
            if any(run.inside[collective] > 0.05 * sum(run.inside.values()) for run in both):
                inside = [[1e3 * run.inside[collective] for run in runs[side]] for side in (ALONE, TUTTI)]
                calls = (f"{runs[side][0].calls[collective]:,.0f}" for side in (ALONE, TUTTI))
                row(title, collective.lower(), *calls, *compared(inside[0], inside[1], 1))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prefix", type=peers.installed_tree, help="where a release build is installed")
    add("programs", nargs="*", default=[], help=f"all, unless some are named: {' '.join(APPLICATIONS)}")
    add("--ranks", type=peers.positive, default=2, help="processes in a job, an even number (2)")
    add("--turns", type=peers.positive, default=5, help="runs of each program on each side (5)")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.programs if name not in APPLICATIONS]:
        parser.error(f"there is no program {unknown[0]!r}; there are {' '.join(APPLICATIONS)}")
    if arguments.ranks % 2:
        parser.error("--ranks must be even, to make two pools")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    apps = peers.fetch("apps")
    mpirun = peers.on_this_host("openmpi", apps, arguments.ranks)
    mpirun = mpirun.with_variables(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    results: dict[str, dict[str, list[Run]]] = {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        timer = peers.build_preload("timer", directory)
        large_timer = peers.build_preload("timer", directory, "LARGE_COUNTS")
        launchers = {
            ALONE: mpirun.with_variables(LD_PRELOAD=timer),
            TUTTI: mpirun.with_variables(LD_PRELOAD=large_timer).with_tutti(arguments.prefix),
        }
        generate: list[Word] = [apps / "bin/ld1.x", "-in", INPUTS / "silicon.ld1"]
        peers.on_this_host("openmpi", apps, 1).run("ld1.x", *generate, timeout=TIMEOUT, cwd=directory)
        for program in arguments.programs or APPLICATIONS:
            application = APPLICATIONS[program]
            runs: dict[str, list[Run]] = {ALONE: [], TUTTI: []}
            for side in peers.in_turns(list(runs), arguments.turns, quiet=True):
                runs[side].append(run_once(application, launchers[side], arguments.ranks, apps, directory))
                note(f"{program} on {side}: {runs[side][-1].seconds:.2f} s")
            check(application, runs)
            results[application.title] = runs
    print(f"{arguments.ranks} ranks; the median and range of {arguments.turns} turns.", end=" ")
    print("A ratio is in brackets unless three or more turns gave ranges that do not overlap.\n")
    print_totals(results)
    print("\nThe collectives that take over 5% of that time:\n")
    print_profile(results)


if __name__ == "__main__":
    peers.run_main(main)
