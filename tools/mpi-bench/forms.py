#!/usr/bin/env python3
"""Times v-collectives, derived datatypes, user operations and non-blocking calls beside the MPI's own."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=peers.installed_tree, help="where a release build is installed")
    parser.add_argument("--under", choices=peers.TITLES, default="openmpi", help="the MPI")
    arguments = parser.parse_args()
    mpi = peers.fetch(arguments.under)
    launcher = peers.on_this_host(arguments.under, mpi, 2).with_tutti(arguments.prefix)
    with tempfile.TemporaryDirectory() as directory:
        program = peers.build_program("forms", mpi, Path(directory))
        print(launcher.with_variables(UCC_MPI_SUMMARY="n").run("forms", program, timeout=300), end="")


if __name__ == "__main__":
    peers.run_main(main)
