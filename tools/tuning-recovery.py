#!/usr/bin/env python3
"""Checks `tutti tune` against `tutti perf`, from a bad default and from the real ones.

Each figure is the median of separate jobs, which take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile

Settings = dict[str, str]


def tutti(command: str, arguments: list[str], settings: Settings) -> str:
    environment = os.environ | {"UCC_TUNER_FILE": ""} | settings
    return subprocess.check_output([command, *arguments], env=environment, text=True)


def table_row(collective: str, flags: argparse.Namespace) -> str:
    job = [collective, "--ranks", flags.ranks, "-b", "32", "-e", "1M", "-f", "8"]

    def perf(settings: Settings) -> dict[int, float]:
        table = tutti(flags.tutti, ["perf", *job, "-n", "100", "-w", "20", "-c", "0"], settings)
        rows = [line.split() for line in table.splitlines() if line and not line.startswith("#")]
        return {int(row[0]): float(row[5]) for row in rows}

    components = json.loads(tutti(flags.tutti, ["info", "--json"], {}))["components"]
    shm = next(component for component in components if component["name"] == "tl/shm")
    names = [row["name"] for row in shm["algorithms"] if row["collective"] == collective]
    rivals: dict[str, Settings] = {name: {"UCC_TL_SHM_TUNE": f"{collective}:@{name}"} for name in names}
    rivals |= {"bad": {"UCC_TL_TCP_TUNE": f"{collective}:inf"}, "real": {}}

    with tempfile.TemporaryDirectory() as directory:
        for start in ["bad", "real"]:
            file = f"{directory}/{start}.csv"
            tutti(flags.tutti, ["tune", *job, "--budget", "10", "-o", file], rivals[start])
            rivals[f"{start}+file"] = rivals[start] | {"UCC_TUNER_FILE": file}
        rounds = [{name: perf(settings) for name, settings in rivals.items()} for _ in range(flags.rounds)]

    bad, recovered, real = [], [], []
    for size in rounds[0]["real"]:
        time = {name: statistics.median(each[name][size] for each in rounds) for name in rivals}
        best = min(time[name] for name in names)
        bad.append(time["bad"] / best)
        recovered.append(time["bad+file"] / best)
        real.append(time["real+file"] / time["real"])
    return f"| {collective} | {min(bad):.1f} to {max(bad):.1f} | {max(recovered):.2f} | {max(real):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutti", help="the command, from an optimised build")
    parser.add_argument("collectives", nargs="+")
    parser.add_argument("--ranks", default="2")
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    print("| Collective | Bad default over the best | With its file, at worst |", end=" ")
    print("Real defaults: with their file over without, at worst |\n|---|---:|---:|---:|")
    for collective in flags.collectives:
        print(table_row(collective, flags))


if __name__ == "__main__":
    main()
