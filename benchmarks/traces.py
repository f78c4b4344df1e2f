"""Completion times on the public traces.

python -m benchmarks.traces rigid FOLDER      FOLDER holds the traces and reference.csv
python -m benchmarks.traces elastic FOLDER    FOLDER holds pollux-*.csv and speed.csv
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean

from scheduler.core import POLICIES
from scheduler.simulation import (
    InputError,
    SimulatedJob,
    Workload,
    read_speeds,
    read_trace,
    simulate,
    uniform_nodes,
)
from scheduler.simulation.tables import read_rows

# Smaller traces are smoke tests.
LEAST_JOBS = 100


def rigid(folder: Path) -> dict[str, object]:
    """goodput's mean against an all-knowing srtf's, and its 99th percentile against fifo's."""
    rows = read_rows(folder / "reference.csv", ["trace", "jobs", "gpus", "policy", "mean_jct_s", "p99_jct_s"])
    reference = {(row.text("trace"), row.text("policy")): row for row in rows}
    traces = {}
    for (trace, policy), srtf in reference.items():
        if policy == "srtf" and srtf.whole("jobs") >= LEAST_JOBS:
            workload = Workload(
                read_trace(folder / f"{trace}.csv"), uniform_nodes(srtf.whole("gpus") // 8, 8)
            )
            summary = simulate(workload, "goodput").summary()
            traces[trace] = {
                "mean_over_srtf": summary["mean_jct_s"] / srtf.number("mean_jct_s"),
                "p99_over_fifo": summary["p99_jct_s"] / reference[trace, "fifo"].number("p99_jct_s"),
                "starts_per_job": summary["starts_per_job"],
            }
    ratios = ("mean_over_srtf", "p99_over_fifo")
    return {
        **traces,
        "geometric_mean": {key: geometric_mean(each[key] for each in traces.values()) for key in ratios},
    }


def elastic(folder: Path) -> dict[str, object]:
    """Every policy on 16 nodes of 4 GPUs, and two with every job held to the size that it asks for."""
    speeds = read_speeds(folder / "speed.csv")
    paths = sorted(folder.glob("pollux-*.csv"))
    if not paths:
        raise InputError(f"{folder} has no pollux-*.csv")
    workloads = [Workload(read_trace(path, speeds), uniform_nodes(16, 4)) for path in paths]
    figures: dict[str, object] = {policy: _over(workloads, policy) for policy in POLICIES}
    fixed = [replace(workload, jobs=tuple(map(_at_fixed_size, workload.jobs))) for workload in workloads]
    return figures | {f"{policy}_at_fixed_sizes": _over(fixed, policy) for policy in ("fifo", "firstfit")}


def _over(workloads: Sequence[Workload], policy: str) -> dict[str, object]:
    summaries = [simulate(workload, policy).summary() for workload in workloads]
    return {
        "mean_jct_s": round(fmean(each["mean_jct_s"] for each in summaries)),
        "by_workload": [round(each["mean_jct_s"]) for each in summaries],
        "starts_per_job": round(fmean(each["starts_per_job"] for each in summaries), 2),
    }


def _at_fixed_size(job: SimulatedJob) -> SimulatedJob:
    roles = tuple(replace(role, min=role.count, max=role.count) for role in job.view.roles)
    return replace(job, view=replace(job.view, roles=roles))


def main() -> None:
    suites = {"rigid": rigid, "elastic": elastic}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=suites)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    try:
        print(json.dumps(suites[options.suite](options.folder), indent=2))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
