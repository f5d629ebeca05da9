"""What the benchmarks share: building a C client of the library, running programs, and printing tables."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def parser_with_library(description: str | None) -> argparse.ArgumentParser:
    def library(text: str) -> Path:
        if not Path(text).is_file():
            raise argparse.ArgumentTypeError(f"there is no library at {text}; run make, or pass --lib")
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=description)
    default = str(ROOT / "target/release/libucc.so")
    parser.add_argument("--lib", type=library, default=default, help="Tutti's library")
    return parser


def forget_settings() -> None:
    """Keeps the user's settings, and any other copy of the library, from the programs that this one starts."""
    for name in list(os.environ):
        if "UCC_" in name or name.startswith(("NCCL_", "LD_LIBRARY_PATH", "LD_PRELOAD")):
            del os.environ[name]
    os.environ.update(UCC_CONFIG_FILE="", UCC_TL_TCP_IFACE="lo")


def build(name: str, library: Path, directory: Path) -> Path:
    program = directory / name
    (linked := directory / "libucc.so.1").symlink_to(library)
    flags = ["-O2", "-pthread", "-Wl,-z,now,-rpath,$ORIGIN", f"-I{ROOT}/core/capi/include"]
    run("cc", *flags, HERE / f"{name}.c", linked, "-o", program)
    return program


def run(program: str | Path, *arguments: str | Path, **settings: str) -> str:
    if not shutil.which(program):
        sys.exit(f"{program} is not installed")
    environment = os.environ | settings
    done = subprocess.run(
        [program, *arguments], env=environment, stdout=subprocess.PIPE, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{Path(program).name} failed with status {done.returncode}")
    return done.stdout


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
