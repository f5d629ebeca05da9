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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutti", help="the command, from an optimised build")
    parser.add_argument("collective")
    parser.add_argument("--ranks", default="2")
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    job = [flags.collective, "--ranks", flags.ranks, "-b", "32", "-e", "1M", "-f", "8"]

    def tutti(arguments: list[str], settings: Settings) -> str:
        environment = os.environ | {"UCC_TUNER_FILE": ""} | settings
        return subprocess.check_output([flags.tutti, *arguments], env=environment, text=True)

    def perf(settings: Settings) -> dict[int, float]:
        table = tutti(["perf", *job, "-n", "100", "-w", "20", "-c", "0"], settings)
        rows = [line.split() for line in table.splitlines() if line and not line.startswith("#")]
        return {int(row[0]): float(row[5]) for row in rows}

    components = json.loads(tutti(["info", "--json"], {}))["components"]
    shm = next(component for component in components if component["name"] == "tl/shm")
    names = [row["name"] for row in shm["algorithms"] if row["collective"] == flags.collective]
    rivals: dict[str, Settings] = {name: {"UCC_TL_SHM_TUNE": f"{flags.collective}:@{name}"} for name in names}
    rivals |= {"bad": {"UCC_TL_TCP_TUNE": f"{flags.collective}:inf"}, "real": {}}

    with tempfile.TemporaryDirectory() as directory:
        for start in ["bad", "real"]:
            file = f"{directory}/{start}.csv"
            tutti(["tune", *job, "--budget", "10", "-o", file], rivals[start])
            rivals[f"{start}+file"] = rivals[start] | {"UCC_TUNER_FILE": file}
        rounds = [{name: perf(settings) for name, settings in rivals.items()} for _ in range(flags.rounds)]

    print(f"{'size':>8} {'best':>14} {'us':>8} {'bad/best':>9} {'bad+file/best':>14} {'real+file/real':>15}")
    for size in rounds[0]["real"]:
        time = {name: statistics.median(each[name][size] for each in rounds) for name in rivals}
        best = min(names, key=time.__getitem__)
        print(
            f"{size:8} {best:>14} {time[best]:8.2f} {time['bad'] / time[best]:9.2f}"
            f" {time['bad+file'] / time[best]:14.2f} {time['real+file'] / time['real']:15.2f}"
        )


if __name__ == "__main__":
    main()
