#!/usr/bin/env python3
"""Times the creation of contexts, and of teams from a map, on 2 to 64 ranks of this machine.

It fails if a team costs 20 µs, or if a rank's work or memory grows faster than the ranks from 6 to 60.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from client import build, forget_settings, parser_with_library, row, run

RANKS = [2, 4, 6, 16, 32, 60, 64]
FEW, MANY = 6, 60
TEAM_LIMIT_MICROSECONDS = 20
# A figure of set_up.c, its heading, and what to divide it by.
CONTEXT_COLUMNS = [
    ("context", "Creation (ms)", 1000),
    ("processor", "Processor time (ms)", 1000),
    ("system_calls", "System calls", 1),
    ("allocations", "Allocations", 1),
    ("heap", "Heap (KiB)", 1024),
    ("resident", "Resident (KiB)", 1024),
]
TEAM_COLUMNS = [
    ("call", "An allreduce (µs)", 1),
    ("team_and_call", "With a team made and destroyed (µs)", 1),
    ("team", "A rank's time on that team (µs)", 1),
    ("first_team", "On the first team of its shape (µs)", 1),
]

Figures = dict[str, float]


def system_calls(program: Path, ranks: int) -> float:
    """A rank's successful calls while it makes its context, apart from those in which it waits."""
    trace = program.with_name("trace")
    options = ["-f", "--seccomp-bpf", "--successful-only", "--trace=!sched_yield,clock_nanosleep,futex"]
    run("strace", *options, "-o", trace, program, str(ranks), "1")
    _, between_marks, _ = trace.read_text(errors="replace").split("getppid(")
    return between_marks.count(" = ") / ranks


def measure(program: Path, ranks: int, turns: int) -> Figures:
    outputs = [run(program, str(ranks), str(2000 // ranks)) for _ in range(turns)]
    jobs = [dict(line.split() for line in output.splitlines()) for output in outputs]
    figures = {name: statistics.median(float(job[name]) for job in jobs) for name in jobs[0]}
    if ranks in (FEW, MANY) and shutil.which("strace"):
        figures["system_calls"] = system_calls(program, ranks)
    return figures


def print_table(columns: list[tuple[str, str, int]], by_ranks: dict[int, Figures]) -> None:
    def text(value: float) -> str:
        return f"{value:,.{1 if value < 100 else 0}f}"

    row("Ranks", *(heading for _, heading, _ in columns))
    row(*["---:"] * (len(columns) + 1))
    for ranks, figures in by_ranks.items():
        row(ranks, *(text(figures[name] / unit) if name in figures else "" for name, _, unit in columns))
    print()


def main() -> None:
    parser = parser_with_library(__doc__)
    parser.add_argument("--turns", type=int, default=5, help="jobs of each size, whose median counts")
    arguments = parser.parse_args()
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")
    forget_settings()
    with tempfile.TemporaryDirectory() as directory:
        program = build("set_up", arguments.lib, Path(directory))
        by_ranks = {ranks: measure(program, ranks, arguments.turns) for ranks in RANKS}
    print_table(CONTEXT_COLUMNS, by_ranks)
    print_table(TEAM_COLUMNS, by_ranks)

    few, many = by_ranks[FEW], by_ranks[MANY]
    if "system_calls" not in few:
        print("System calls were not counted, because strace is not installed.")
    growth = {heading: many[name] / few[name] for name, heading, _ in CONTEXT_COLUMNS[1:] if name in few}
    factors = (f"{heading.split(' (')[0].lower()} {factor:.1f}" for heading, factor in growth.items())
    print(f"From {FEW} to {MANY} ranks, a rank's figures grow by these factors: {', '.join(factors)}.")
    if max(growth.values()) > MANY / FEW:
        sys.exit("a rank's set-up grows faster than the ranks")
    if max(figures["team"] for figures in by_ranks.values()) >= TEAM_LIMIT_MICROSECONDS:
        sys.exit(f"a team costs {TEAM_LIMIT_MICROSECONDS} µs or more")


if __name__ == "__main__":
    main()
