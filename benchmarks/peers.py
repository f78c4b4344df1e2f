"""Slurm, tuned for latency, and then Muster, on the same work. It needs root, and Debian's Slurm packages."""

import json
import os
import re
import subprocess
from argparse import ArgumentParser
from pathlib import Path

from benchmarks import latency, throughput

TUNED = "batch_sched_delay=0,sched_min_interval=0,sched_interval=1"
_SLURM_SAYS = {
    "start_seconds": r"sbatch: submit to 8 of 8 started: median ([\d.]+)",
    "urgent_start_seconds": r"preempting: median ([\d.]+)",
    "trivial_jobs_a_second": r"([\d.]+) trivial jobs/s",
    "submissions_a_second": r"([\d.]+) held submissions/s",
}


def slurm(script: Path) -> dict[str, float]:
    said = subprocess.check_output(["bash", script], env=os.environ | {"SCHED": TUNED}, text=True)
    figures = {name: float(re.findall(pattern, said)[0]) for name, pattern in _SLURM_SAYS.items()}
    return figures | {"array_members_a_second": figures["submissions_a_second"]}  # against its single ones


def muster(history: int) -> dict[str, float]:
    starts, rates = latency.measure(9, history), throughput.measure(history)
    return {
        "start_seconds": starts["on_an_idle_cluster"]["median"],
        "urgent_start_seconds": starts["over_a_victim"]["median"],
        "array_members_a_second": round(throughput.ARRAY / rates["array_of_1000_seconds"]),
        **rates,
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path, help="slurm.sh")
    parser.add_argument("--history", type=int, default=0, help="finished jobs that Muster starts with")
    arguments = parser.parse_args()
    theirs, ours = slurm(arguments.script.absolute()), muster(arguments.history)
    ratios = {name: round(ours[name] / figure, 2) for name, figure in theirs.items()}
    print(json.dumps({"slurm": theirs, "muster": ours, "muster_over_slurm": ratios}, indent=2))


if __name__ == "__main__":
    main()
