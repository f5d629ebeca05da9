"""What the MPI benchmarks and suites share: fetching an MPI, building against it, and running a job."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar, Union

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TITLES = {"openmpi": "Open MPI", "mpich": "MPICH", "intelmpi": "Intel MPI"}
TIMED_OUT = 124

Word = Union[str, Path]  # noqa: UP007 (Python 3.9)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Launcher:
    """A command that starts ranks, up to the program's name, and the variables that go with it."""

    words: Sequence[Word]
    variables: dict[str, str] = field(default_factory=dict)

    def with_variables(self, **variables: str) -> Launcher:
        return replace(self, variables=self.variables | variables)

    def inside(self, *words: Word) -> Launcher:
        return replace(self, words=[*words, *self.words])

    def with_tutti(self, prefix: Path) -> Launcher:
        return self.inside(prefix / "bin/tutti", "run", "--mpi", "--")

    def attempt(self, *program: Word, timeout: float, cwd: Path | None = None) -> tuple[int, str]:
        """The job's status and output. It sees none of the user's settings for any of the libraries."""
        settings = re.compile(r"UCC_|UCX_|_MCA_|^I_MPI_|^MPIR_CVAR_|^HYDRA_|^LD_PRELOAD$|^LD_LIBRARY_PATH$")
        inherited = {name: value for name, value in os.environ.items() if not settings.search(name)}
        # `timeout` asks the launcher to end, which takes its ranks with it.
        done = subprocess.run(
            ["timeout", "--foreground", "--kill-after=10", str(timeout), *self.words, *program],
            env=inherited | {"UCC_CONFIG_FILE": ""} | self.variables,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        return done.returncode, done.stdout

    def run(self, name: str, *program: Word, timeout: float, cwd: Path | None = None) -> str:
        status, output = self.attempt(*program, timeout=timeout, cwd=cwd)
        if status != 0:
            cause = f"ran past {timeout:g} s" if status == TIMED_OUT else f"failed with {status}"
            sys.exit(f"{output[-3000:]}\n{name} {cause}")
        return output


def fetch(name: str) -> Path:
    return Path(subprocess.check_output([HERE / "fetch-peer", name], text=True).removesuffix("\n"))


def can_fetch(name: str) -> bool:
    return subprocess.run([HERE / "fetch-peer", name], stdout=subprocess.DEVNULL, check=False).returncode == 0


def mpi_flags(prefix: Path) -> list[str]:
    """What `cc` needs after the sources to build against the MPI in `prefix`."""
    return [
        f"-I{prefix}/include",
        f"-L{prefix}/lib",
        "-lmpi",
        "-Xlinker",
        "-rpath",
        "-Xlinker",
        f"{prefix}/lib",
    ]


def build_program(source: str, prefix: Path, directory: Path) -> Path:
    program = directory / f"{source}-{prefix.name}"
    subprocess.run(["cc", "-O2", HERE / f"{source}.c", "-o", program, *mpi_flags(prefix)], check=True)
    return program


def build_preload(source: str, directory: Path, *macros: str) -> str:
    library = directory / ("-".join([source, *macros]) + ".so")
    flags = ["-O2", "-shared", "-fPIC", *(f"-D{macro}" for macro in macros)]
    subprocess.run(["cc", *flags, HERE / f"{source}.c", "-o", library, "-ldl"], check=True)
    return str(library)


def is_oversubscribed(ranks: int) -> bool:
    return ranks > len(os.sched_getaffinity(0))


def on_this_host(peer: str, prefix: Path, ranks: int, tcp: bool = False) -> Launcher:
    """Keeps to shared memory, or to TCP on loopback. MPICH needs `yield.c` where the others get a switch."""
    oversubscribed = is_oversubscribed(ranks)
    ucx = {"UCX_TLS": "self,tcp" if tcp else "self,sm", "UCX_NET_DEVICES": "lo" if tcp else "all"}
    if peer == "openmpi":
        variables = {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,tcp" if tcp else "self,sm",
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "OMPI_MCA_mpi_yield_when_idle": str(int(oversubscribed)),
        }
        mpirun = [f"{prefix}/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
        return Launcher(mpirun, variables | ucx)
    if peer == "mpich":
        binding = "none" if oversubscribed else "core"
        mpiexec = [f"{prefix}/bin/mpiexec", "-iface", "lo", "-bind-to", binding, "-n", str(ranks)]
        return Launcher(mpiexec, ucx | {"MPIR_CVAR_NOLOCAL": str(int(tcp))})
    variables = {"I_MPI_ROOT": str(prefix), "I_MPI_FABRICS": "shm", "I_MPI_HYDRA_IFACE": "lo"}
    variables["PATH"] = f"{prefix}/bin{os.pathsep}{os.environ['PATH']}"
    if oversubscribed:
        variables |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    return Launcher([f"{prefix}/bin/mpiexec", "-host", "localhost", "-n", str(ranks)], variables)


def served(output: str) -> tuple[int, int] | None:
    """The calls that Tutti served and all collective calls, from the front's closing lines."""
    counts = re.findall(r"tutti: served (\d+) of (\d+) collective calls", output)
    return (sum(int(part) for part, _ in counts), sum(int(whole) for _, whole in counts)) if counts else None


def in_turns(contenders: Sequence[Item], turns: int, quiet: bool = False) -> Iterator[Item]:
    """Each turn starts with the next contender, so that a busy spell falls on all of them."""
    for turn in range(turns):
        if not quiet:
            note(f"turn {turn + 1} of {turns}")
        first = turn % len(contenders)
        yield from [*contenders[first:], *contenders[:first]]


def installed_tree(text: str) -> Path:
    prefix = Path(text).resolve()
    if not ((prefix / "bin/tutti").is_file() and (prefix / "lib/libtutti_mpi.so").is_file()):
        raise argparse.ArgumentTypeError(f"{text} lacks bin/tutti or lib/libtutti_mpi.so; run make install")
    return prefix


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{Path(error.cmd[0]).name} failed with status {error.returncode}")
