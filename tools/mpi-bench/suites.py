#!/usr/bin/env python3
"""Runs MPICH's collective tests and mpi4py's whole suite with and without Tutti, under Open MPI and MPICH.

It fails if a test passes only without Tutti. Each job's result is kept, so an interrupted run resumes, and
the jobs without Tutti run only once. A new build of Tutti runs its own jobs again.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import peers
from peers import Launcher, Word, note, row

PEERS = ["openmpi", "mpich"]
# What MPICH's `configure` would find on Linux. Running it takes longer than building the tests.
FEATURES = """DOUBLE__COMPLEX FLOAT__COMPLEX GETRUSAGE LIMITS_H LONG_DOUBLE LONG_DOUBLE__COMPLEX LONG_LONG
    MPI_WIN_CREATE STDARG_H STDINT_H STDLIB_H STRING_H SYS_RESOURCE_H SYS_TIME_H UNISTD_H _BOOL"""
# The element types for which that script generates the tests with random datatypes.
ELEMENT_TYPES = ["MPI_INT", "MPI_INT:4+MPI_DOUBLE:8"]
MPI4PY_RANKS = 3
# Each rank of mpi4py's suite reports to a file of its own.
LOG_EACH_RANK = ["sh", "-c", 'exec "$@" >"log.$PMIX_RANK$PMI_RANK" 2>&1', "sh"]


@dataclass
class Job:
    name: str
    ranks: int
    command: list[Word]


@dataclass
class Result:
    passed: list[str]
    failed: list[str]
    served: tuple[int, int] | None
    seconds: float


class MpichSuite:
    """A job is one line of the test list, and passes if it prints "No Errors"."""

    name, title = "coll", "MPICH's `test/mpi/coll`"

    def __init__(self, sources: Path, mpi: Path, directory: Path) -> None:
        self.root = sources / "mpich/test/mpi"
        self.mpi = mpi
        self.directory = directory / "programs"
        self.variables: dict[str, str] = {}

    def jobs(self) -> Iterator[Job]:
        for line in [*(self.root / "coll/testlist.in").read_text().splitlines(), *self.datatype_lines()]:
            # `@` marks a test that needs 20 GB, and `env=` repeats a test with one of MPICH's own algorithms.
            if line and not line.startswith(("#", "@")) and " env=" not in line:
                program, ranks, *options = line.split()
                arguments = [option.removeprefix("arg=") for option in options if option.startswith("arg=")]
                name = " ".join([program, ranks, *arguments])
                yield Job(name, int(ranks), [self.directory / program, *arguments])

    def datatype_lines(self) -> Iterator[str]:
        for line in (self.root / "maint/dtp-test-config.txt").read_text().splitlines():
            # Those with `mem=` need gigabytes and minutes.
            if line.startswith("coll/") and "mem=" not in line:
                program, _, counts, _, ranks, objects, *_ = line.removeprefix("coll/").split(":")
                cases = [(kind, count) for kind in ELEMENT_TYPES for count in counts.split()]
                for seed, (kind, count) in enumerate(cases, start=1):
                    options = [f"type={kind}", f"count={count}", f"seed={seed}", f"testsize={objects}"]
                    yield " ".join([program, ranks, *(f"arg=-{option}" for option in options)])

    def compile(self, *arguments: Word) -> subprocess.CompletedProcess[str]:
        includes = [self.directory / "include", self.root / "include", self.root / "dtpools/include"]
        flags = ["-O1", "-w", "-Werror=implicit-function-declaration", *(f"-I{path}" for path in includes)]
        command = ["cc", *flags, *arguments, *peers.mpi_flags(self.mpi), "-lm"]
        return subprocess.run(command, cwd=self.directory, capture_output=True, text=True, check=False)

    def support_library(self) -> Path:
        library = self.directory / "libmtest.so"
        if not library.exists():
            (self.directory / "include").mkdir(parents=True, exist_ok=True)
            macros = "".join(f"#define HAVE_{feature} 1\n" for feature in FEATURES.split())
            macros += "#define THREAD_PACKAGE_NAME THREAD_PACKAGE_NONE\n"
            for header in ["include/mpitestconf.h", "dtpoolsconf.h"]:
                (self.directory / header).write_text(macros)
            sources = [self.root / f"util/{name}.c" for name in ["mtest", "mtest_common", "mtest_single"]]
            done = self.compile(
                "-shared", "-fPIC", "-o", library, *sources, *self.root.glob("dtpools/src/*.c")
            )
            if done.returncode != 0:
                sys.exit(f"{done.stderr}cannot build the support code of MPICH's tests")
        return library

    def prepare(self, job: Job) -> str:
        """Builds the job's program, or returns why that fails, as for calls that the MPI lacks."""
        program = Path(job.command[0])
        if program.exists():
            return ""
        library = self.support_library()
        rules = (self.root / "coll/Makefile.am").read_text()
        source = re.search(rf"^{program.name}_SOURCES\s*=\s*(\S+)", rules, re.MULTILINE)
        macros = re.findall(rf"^{program.name}_CPPFLAGS\s*=\s*(-D\S+)", rules, re.MULTILINE)
        path = self.root / "coll" / (source[1] if source else f"{program.name}.c")
        done = self.compile(*macros, path, "-o", program, library)
        return done.stderr if done.returncode != 0 else ""

    def passes(self, job: Job, status: int, output: str, logs: list[str]) -> dict[str, bool]:
        return {job.name: status == 0 and "No Errors" in output}


class Mpi4pySuite:
    """A job is one module, and a test passes if it does so on every rank."""

    name, title = "mpi4py", "mpi4py's suite"

    def __init__(self, sources: Path, mpi: Path, directory: Path) -> None:
        self.python = sources / "bin/python"
        self.root = sources / "mpi4py/test"
        self.variables = {"LD_LIBRARY_PATH": f"{mpi}/lib", "OPENBLAS_NUM_THREADS": "1"}
        self.variables["PATH"] = f"{mpi}/bin{os.pathsep}{os.environ['PATH']}"

    def jobs(self) -> Iterator[Job]:
        main: list[Word] = [*LOG_EACH_RANK, self.python, self.root / "main.py", "--verbose", "--no-builddir"]
        for module in sorted(self.root.glob("test_*.py")):
            yield Job(module.stem, MPI4PY_RANKS, [*main, module.stem])

    def prepare(self, job: Job) -> str:
        return ""

    def passes(self, job: Job, status: int, output: str, logs: list[str]) -> dict[str, bool]:
        by_rank = [self.verdicts(log) for log in logs]
        names = sorted({name for verdicts in by_rank for name in verdicts})
        seen = {name: [verdicts.get(name, "") for verdicts in by_rank] for name in names}
        ran = {name: verdicts for name, verdicts in seen.items() if set(verdicts) != {"skipped"}}
        passes = {name: set(verdicts) <= {"ok", "skipped"} for name, verdicts in ran.items()}
        # A crash or a hang after the last test shows only here.
        return passes | {f"{job.name} exits cleanly": status == 0}

    @staticmethod
    def verdicts(log: str) -> dict[str, str]:
        """Each test's last word. One that was cut short has none."""
        report = re.split(r"^(?:={70}|-{70}\nRan )", log, flags=re.MULTILINE)[0]
        parts = re.split(r"^(test\w*) \((\w+\.\w+)[\w.]*\)", report, flags=re.MULTILINE)
        words = r"(?:\.\.\. |^)(ok|skipped|expected failure|FAIL|ERROR)\b"
        verdicts = {}
        for test, case, text in zip(parts[1::3], parts[2::3], parts[3::3]):
            found = re.findall(words, text, re.MULTILINE)
            verdicts[f"{case}.{test}"] = found[-1].replace("expected failure", "skipped") if found else ""
        return verdicts


class OutOfTime(Exception):
    """The time of `--minutes` is over."""


class Runner:
    """Runs one suite under one MPI."""

    def __init__(
        self, kind: type[MpichSuite | Mpi4pySuite], peer: str, arguments: argparse.Namespace
    ) -> None:
        self.peer = peer
        self.arguments = arguments
        self.mpi = peers.fetch(peer)
        self.directory: Path = arguments.results.resolve() / f"{kind.name}-{peer}"
        self.directory.mkdir(parents=True, exist_ok=True)
        self.suite = kind(peers.fetch("suites"), self.mpi, self.directory)
        self.scratch = tempfile.TemporaryDirectory()
        self.yield_library = peers.build_preload("yield", Path(self.scratch.name))
        front = (arguments.prefix / "lib/libtutti_mpi.so").read_bytes()
        self.build = f"tutti-{hashlib.sha256(front).hexdigest()[:12]}"

    def launcher(self, job: Job, side: str) -> Launcher:
        launcher = peers.on_this_host(self.peer, self.mpi, job.ranks).with_variables(**self.suite.variables)
        if self.peer == "mpich":
            launcher = launcher.with_variables(LD_PRELOAD=self.yield_library)
        else:
            # Spawned processes reach their parents only through TCP.
            launcher = launcher.with_variables(OMPI_MCA_btl="self,sm,tcp")
        if side == "alone":
            return launcher
        return launcher.with_tutti(self.arguments.prefix).with_variables(
            UCC_MPI_SETUP_AFTER="0", UCC_TL_TCP_IFACE="lo"
        )

    def run(self, job: Job, side: str) -> tuple[Result, str]:
        if error := self.suite.prepare(job):
            return Result([], [job.name], None, 0), error
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            launcher = self.launcher(job, side)
            start = time.monotonic()
            status, output = launcher.attempt(*job.command, timeout=self.arguments.timeout, cwd=directory)
            seconds = time.monotonic() - start
            logs = [path.read_text(errors="replace") for path in sorted(directory.glob("log.*"))]
        passes = self.suite.passes(job, status, output, logs)
        passed = [test for test in passes if passes[test]]
        failed = [test for test in passes if not passes[test]]
        text = "\n".join([*logs, output, f"The status was {status}.\n"])
        return Result(passed, failed, peers.served(text), seconds), text

    def path(self, job: Job, side: str, suffix: str) -> Path:
        return self.directory / side / (re.sub(r"\W+", "-", job.name) + suffix)

    def result(self, job: Job, side: str, deadline: float) -> Result:
        path = self.path(job, side, ".json")
        if path.exists():
            kept = Result(**json.loads(path.read_text()))
            if not (self.arguments.retry and kept.failed):
                return kept
        if time.monotonic() > deadline:
            raise OutOfTime
        result, log = self.run(job, side)
        path.parent.mkdir(exist_ok=True)
        self.path(job, side, ".log").write_text(log)
        partial = self.path(job, side, ".partial")
        partial.write_text(json.dumps(asdict(result)))
        partial.replace(path)
        verdict = f"{len(result.failed)} FAILED" if result.failed else "ok"
        note(f"{self.peer}, {side}: {job.name}: {verdict}, {result.seconds:.1f} s")
        return result

    def compare(self, deadline: float) -> list[str]:
        """Prints a row of counts, and returns what is wrong."""
        jobs = [job for job in self.suite.jobs() if self.arguments.only.search(job.name)]
        if not jobs:
            return []
        alone = [self.result(job, "alone", deadline) for job in jobs]
        # A job with nothing to lose would only run into the time limit again.
        pairs = [(job, before) for job, before in zip(jobs, alone) if before.passed]
        with_tutti = [self.result(job, self.build, deadline) for job, _ in pairs]
        problems = []
        for (job, before), after in zip(pairs, with_tutti):
            log = self.path(job, self.build, ".log")
            lost = sorted(set(before.passed) - set(after.passed))
            problems += [f"{test} passes only without Tutti; see {log}" for test in lost]
        passed = sum(len(result.passed) for result in alone)
        tests = passed + sum(len(result.failed) for result in alone)
        counts = [result.served or (0, 0) for result in with_tutti]
        served = sum(part for part, _ in counts)
        calls = f"{served:,} of {sum(whole for _, whole in counts):,}"
        busy_jobs = f"{sum(part > 0 for part, _ in counts)} of {len(pairs)}"
        row(
            self.suite.title, peers.TITLES[self.peer], tests, passed, passed - len(problems), busy_jobs, calls
        )
        if served == 0:
            problems.append(f"Tutti served no call of {self.suite.title}")
        return [f"{peers.TITLES[self.peer]}: {problem}" for problem in problems]


SUITES: dict[str, type[MpichSuite | Mpi4pySuite]] = {"coll": MpichSuite, "mpi4py": Mpi4pySuite}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prefix", type=peers.installed_tree, help="where Tutti is installed")
    add("--suite", choices=SUITES, help="run only this suite")
    add("--under", choices=PEERS, help="use only this MPI")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run only the jobs whose names match")
    add("--minutes", type=float, default=float("inf"), help="start no job after this long, and exit with 75")
    add("--timeout", type=peers.positive, default=300, help="most seconds for one job (300)")
    add("--retry", action="store_true", help="run again the jobs in which a test failed")
    add("--results", type=Path, default=peers.ROOT / "target/mpi-suites", help="where results and logs stay")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes
    suites = [arguments.suite] if arguments.suite else list(SUITES)
    runners = [
        Runner(SUITES[suite], peer, arguments)
        for suite in suites
        for peer in PEERS
        if arguments.under in (None, peer)
    ]
    if not any(arguments.only.search(job.name) for runner in runners for job in runner.suite.jobs()):
        sys.exit(f"no job matches {arguments.only.pattern!r}")
    row("Suite", "MPI", "Tests", "Pass without Tutti", "Of those, with Tutti", "Jobs served", "Calls served")
    row("---", "---", *["---:"] * 5)
    problems = []
    try:
        for runner in runners:
            problems += runner.compare(deadline)
    except OutOfTime:
        note("\n".join([*problems, "The time is over. Run this again to go on."]))
        sys.exit(os.EX_TEMPFAIL)
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    peers.run_main(main)
