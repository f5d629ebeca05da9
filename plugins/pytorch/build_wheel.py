"""The wheel's build backend: maturin's, after it has been given the `tutti` command and the MPI front.

pip installs them as `bin/tutti` and `lib/libtutti_mpi.so`, just as `make install` does.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-not-found]

DATA = Path("target/data")
PLACES = {"tutti": "scripts/tutti", "libtutti_mpi.so": "data/lib/libtutti_mpi.so"}


def _add_programs(config_settings: dict[str, Any] | None) -> None:
    options: list[str] = maturin.get_maturin_pep517_args(config_settings)
    profile = options[options.index("--profile") + 1] if "--profile" in options else "release"
    # The command's default features link every component into both. A wheel cannot hold a plugin's links.
    build = ["cargo", "build", "--locked", "--profile", profile, "-p", "tutti-cli", "-p", "tutti-mpi"]
    messages = subprocess.check_output([*build, "--message-format=json-render-diagnostics"], text=True)
    files = (Path(file) for line in messages.splitlines() for file in json.loads(line).get("filenames", []))
    built = {file.name: file for file in files}
    for name, place in PLACES.items():
        subprocess.run(["install", "-D", "--strip", built[name], DATA / place], check=True)


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    _add_programs(config_settings)
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    _add_programs(config_settings)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
