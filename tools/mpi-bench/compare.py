#!/usr/bin/env python3
"""Times MPI collectives on Tutti and on its peers, on this machine, and prints a Markdown table.

The peers are fetched once into Tutti's cache. Tutti and stock UCC both run under the same Open MPI.
The libraries take turns, so that a busy spell falls on all of them, and each one's best turn counts.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
WHOLE = ["allreduce", "bcast", "reduce"]
IN_BLOCKS = ["allgather", "reduce_scatter", "alltoall", "gather", "scatter"]
COLLECTIVES = [*WHOLE, *IN_BLOCKS, "barrier"]
UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}
FLOAT_BYTES = 4


class Point(NamedTuple):
    collective: str
    size: int


@dataclass
class Library:
    name: str
    launcher: list[str]
    program: Path
    variables: dict[str, str] = field(default_factory=dict)

    def run(self, points: list[Point], seconds: float, timeout: float, **variables: str) -> str:
        """Runs the benchmark without the user's settings for any of the libraries."""
        settings = re.compile(r"UCC_|UCX_|_MCA_|^I_MPI_|^MPIR_CVAR_|^LD_PRELOAD$")
        inherited = {name: value for name, value in os.environ.items() if not settings.search(name)}
        arguments = [str(seconds), *(f"{collective}:{size}" for collective, size in points)]
        # `timeout` asks the launcher to end, which takes its ranks with it.
        done = subprocess.run(
            ["timeout", "--foreground", str(timeout), *self.launcher, str(self.program), *arguments],
            env=inherited | {"UCC_CONFIG_FILE": ""} | self.variables | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode != 0:
            cause = "ran past --timeout" if done.returncode == 124 else f"failed with {done.returncode}"
            sys.exit(f"{done.stdout[-3000:]}\n{self.name} {cause}")
        return done.stdout


def prepare(peer: str, directory: Path) -> tuple[Path, Path]:
    """Fetches a peer, and returns its prefix and the benchmark built against it."""
    prefix = Path(subprocess.check_output([HERE / "fetch-peer", peer], text=True).removesuffix("\n"))
    program = directory / peer
    link = [f"-L{prefix}/lib", "-lmpi", "-Xlinker", "-rpath", "-Xlinker", f"{prefix}/lib"]
    subprocess.run(["cc", "-O2", f"-I{prefix}/include", HERE / "bench.c", "-o", program, *link], check=True)
    return prefix, program


def can_fetch(peer: str) -> bool:
    return subprocess.run([HERE / "fetch-peer", peer], stdout=subprocess.DEVNULL, check=False).returncode == 0


def line_up(
    tutti: Path, ranks: int, tcp: bool, on_ucx: bool, crowded: bool, directory: Path
) -> list[Library]:
    """Tutti, then each peer that can run this way, with its own switch for yielding when crowded."""
    prefix, program = prepare("openmpi", directory)
    mpirun = [f"{prefix}/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
    alone = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,tcp" if tcp else "self,sm",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "OMPI_MCA_mpi_yield_when_idle": str(int(crowded)),
    }
    with_ucc = alone | {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}
    ucx = {"UCX_TLS": "self,tcp" if tcp else "self,sm", "UCX_NET_DEVICES": "lo" if tcp else "all"}
    only_tcp = {"UCC_TLS": "self,tcp", "UCC_TL_TCP_IFACE": "lo"} if tcp else {}
    # LD_PRELOAD cannot hold a path with a space or a colon.
    (preloaded := directory / "libucc.so.1").symlink_to(tutti.resolve())
    with_tutti = [*mpirun, "-x", f"LD_PRELOAD={preloaded}"]
    if on_ucx:
        only_ucp = {"UCC_TLS": "self,ucp", "UCC_TL_UCP_LIBRARY": f"{prefix}/lib/libucp.so.0"}
        # An installed library finds its plugins, but a build has them all in one file beside it.
        if (bundle := tutti.with_name("libbundle.so")).exists():
            (directory / "libtutti_tl_ucp.so").symlink_to(bundle.resolve())
            only_ucp["UCC_PLUGIN_PATH"] = str(directory)
        return [
            Library("Tutti", with_tutti, program, with_ucc | ucx | only_ucp),
            Library("UCC", mpirun, program, with_ucc | ucx),
        ]
    libraries = [
        Library("Tutti", with_tutti, program, with_ucc | only_tcp),
        Library("Open MPI", mpirun, program, alone),
        Library("UCC", mpirun, program, with_ucc | ucx),
    ]

    if crowded:
        note("MPICH is left out: this build never gives up its core to another rank")
    elif not can_fetch("mpich"):
        note("MPICH is left out: it could not be fetched")
    else:
        prefix, program = prepare("mpich", directory)
        mpiexec = [f"{prefix}/bin/mpiexec", "-iface", "lo", "-bind-to", "core", "-n", str(ranks)]
        libraries.append(Library("MPICH", mpiexec, program, ucx | {"MPIR_CVAR_NOLOCAL": str(int(tcp))}))

    if tcp:
        note("Intel MPI is left out: on one host its collectives always use shared memory")
    elif os.uname().machine != "x86_64":
        note("Intel MPI is left out: it exists only for x86-64")
    elif not can_fetch("intelmpi"):
        note("Intel MPI is left out: it could not be fetched")
    else:
        prefix, program = prepare("intelmpi", directory)
        variables = {"I_MPI_ROOT": str(prefix), "I_MPI_FABRICS": "shm", "I_MPI_HYDRA_IFACE": "lo"}
        variables["PATH"] = f"{prefix}/bin{os.pathsep}{os.environ['PATH']}"
        if crowded:
            variables |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
        mpiexec = [f"{prefix}/bin/mpiexec", "-host", "localhost", "-n", str(ranks)]
        libraries.append(Library("Intel MPI", mpiexec, program, variables))
    return libraries


def prove_not_bypassed(tutti: Library, points: list[Point], timeout: float) -> None:
    """A failed preload leaves stock UCC in place, and Open MPI runs what UCC declines itself."""
    log = tutti.run(points, 0, timeout, OMPI_MCA_coll_ucc_verbose="3", UCC_COLL_TRACE="info")
    if fallback := re.search(r"running fallback (\w+)", log):
        sys.exit(f"Open MPI ran {fallback[1]} itself, so the times would not be Tutti's")
    traced = set(re.findall(r"tutti coll_trace INFO init (\w+)", log))
    if missing := sorted({point.collective for point in points} - traced):
        sys.exit(f"Tutti logged no {', '.join(missing)}, so the times would not be Tutti's")


def choose_points(collectives: list[str], sizes: list[int], ranks: int) -> list[Point]:
    """Rounds each size up to whole floats, and to a block of them for each rank where there are blocks."""
    points = []
    for collective in collectives:
        unit = FLOAT_BYTES * (ranks if collective in IN_BLOCKS else 1)
        rounded = [0] if collective == "barrier" else [-(-size // unit) * unit for size in sizes]
        points += [Point(collective, size) for size in rounded]
    return list(dict.fromkeys(points))


def print_table(times: dict[Point, dict[str, float]], names: list[str]) -> None:
    def row(*cells: str) -> None:
        print("|", " | ".join(cells), "|")

    row("Collective", "Bytes", *(f"{name} (µs)" for name in names), "Fastest peer ÷ Tutti")
    row("---", *["---:"] * (len(names) + 2))
    ratios = {}
    for point, by_name in times.items():
        ratios[point] = min(by_name[name] for name in names[1:]) / by_name[names[0]]
        figures = (f"{by_name[name]:,.2f}" for name in names)
        row(point.collective, size_text(point.size), *figures, f"{ratios[point]:.2f}")
    lowest = min(ratios, key=lambda point: ratios[point])
    print(f"\nGeometric mean of the ratio: {statistics.geometric_mean(ratios.values()):.2f}.", end=" ")
    print(f"Lowest: {ratios[lowest]:.2f}, {lowest.collective} at {size_text(lowest.size)}.", end=" ")
    over_ucc = statistics.geometric_mean(by_name["UCC"] / by_name["Tutti"] for by_name in times.values())
    print(f"Over stock UCC: {over_ucc:.2f}.")


def note(text: str) -> None:
    print(text, file=sys.stderr)


def size_text(size: int) -> str:
    return (
        next(f"{size // scale}{unit}" for unit, scale in UNITS.items() if size % scale == 0) if size else "0"
    )


def size_list(text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"(\d+)([KMG]?)", word.strip().upper())
        size = int(match[1]) * UNITS[match[2]] if match else 0
        if not 0 < size <= 2 << 30:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size from 1 to 2G, such as 64K")
        sizes.append(size)
    return sizes


def collective_list(text: str) -> list[str]:
    names = [word.strip().lower() for word in text.split(",")]
    if unknown := [name for name in names if name not in COLLECTIVES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(COLLECTIVES)}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--lib", type=Path, default=HERE.parents[1] / "target/release/libucc.so", help="Tutti's library")
    add("--ranks", type=int, default=2, help="processes in the job")
    add("--collectives", type=collective_list, default=",".join(COLLECTIVES), help="a comma list")
    add("--sizes", type=size_list, default="8,1K,16K,256K,4M,64M", help="of a rank's largest buffer")
    add("--tcp", action="store_true", help="use TCP on loopback and no shared memory")
    add("--ucx", action="store_true", help="run Tutti's tl/ucp beside stock UCC alone, on the same UCX")
    add("--turns", type=int, default=5, help="runs of each library")
    add("--seconds", type=float, default=0.02, help="least time on one point in one turn")
    add("--timeout", type=float, default=600, help="most seconds for one run")
    arguments = parser.parse_args()
    if not arguments.lib.is_file():
        parser.error(f"there is no library at {arguments.lib}; run make, or pass --lib")
    if arguments.ranks < 2 or arguments.turns < 1:
        parser.error("it takes at least 2 ranks and 1 turn")
    if not (0 <= arguments.seconds < arguments.timeout):
        parser.error("--seconds must be 0 or more, and below --timeout")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    cores = len(os.sched_getaffinity(0))
    points = choose_points(arguments.collectives, arguments.sizes, arguments.ranks)
    times: dict[Point, dict[str, float]] = {point: {} for point in points}
    with tempfile.TemporaryDirectory() as directory:
        crowded = arguments.ranks > cores
        libraries = line_up(
            arguments.lib, arguments.ranks, arguments.tcp, arguments.ucx, crowded, Path(directory)
        )
        prove_not_bypassed(libraries[0], points, arguments.timeout)
        for turn in range(arguments.turns):
            note(f"turn {turn + 1} of {arguments.turns}")
            first = turn % len(libraries)
            for library in libraries[first:] + libraries[:first]:
                output = library.run(points, arguments.seconds, arguments.timeout)
                results = re.findall(r"^result (\w+) (\d+) ([\d.]+)$", output, re.MULTILINE)
                if len(results) != len(points):
                    sys.exit(f"{output[-3000:]}\n{library.name} gave {len(results)} of {len(points)} results")
                for collective, size, time in results:
                    best = times[Point(collective, int(size))]
                    best[library.name] = min(float(time), best.get(library.name, float("inf")))
    medium = "TCP on loopback" if arguments.tcp else "shared memory"
    medium += " through UCX" if arguments.ucx else ""
    print(f"{arguments.ranks} ranks on {cores} cores over {medium}, best of {arguments.turns} turns.\n")
    print_table(times, [library.name for library in libraries])


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{Path(error.cmd[0]).name} failed with status {error.returncode}")
