"""Keeps jobs flowing, and afterwards audits what became of them."""

import random
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

import psutil

from muster.client import LIVE_STATES
from muster.errors import UnreachableError
from tests.support.cluster import job_spec
from tests.support.waiting import wait_until

LIVE_JOBS = 6
# A replica locks its GPU, and writes what it prints to a witness too. Neither relies on Muster's records.
SCRIPT = """
exec 9>"$WITNESSES/$CUDA_VISIBLE_DEVICES"
flock -n 9 || {{ touch "$WITNESSES/held-twice"; exit 99; }}
for line in $(seq {lines}); do
  echo $line; echo $line >> "$WITNESSES/$MUSTER_JOB-$MUSTER_ATTEMPT-$MUSTER_RANK"; sleep 0.2
done
"""


class Workload:
    def __init__(self, cluster, seed):
        self.acknowledged, self.declared_lost = [], set()
        self._cluster, self._chance = cluster, random.Random(seed)
        self._witnesses = cluster.folder / "witnesses"
        self._witnesses.mkdir()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._submit, daemon=True)
        self._thread.start()

    def await_flow(self):
        """Until more have been acknowledged than can be live at once, nothing need have ended."""
        wanted = max(len(self.acknowledged), LIVE_JOBS) + 1
        wait_until(lambda: len(self.acknowledged) >= wanted, "jobs to flow again", timeout=180)

    def _submit(self):
        client, chance, spec = self._cluster.client, self._chance, None
        while spec or not self._stopping.is_set():
            with suppress(UnreachableError):
                if spec is None and len(client.jobs(states=LIVE_STATES)) < LIVE_JOBS:
                    script, env = (
                        SCRIPT.format(lines=chance.randint(1, 20)),
                        {"WITNESSES": str(self._witnesses)},
                    )
                    spec = job_spec(
                        script, chance.choice([1, 1, 2, 3]), 1, env, priority=int(chance.random() < 0.1)
                    )
                if spec:  # until it is acknowledged, under the same key
                    self.acknowledged.append(
                        client.submit(spec, idempotency_key=str(len(self.acknowledged)))["id"]
                    )
                    spec = None
            threading.Event().wait(0.2)

    def finish(self):
        self._stopping.set()
        self._thread.join(180)

        def is_idle():
            with suppress(UnreachableError):
                held = [node["allocated"]["gpu"] for node in client.nodes()]
                unforgotten = list(self._cluster.home.glob("agents/*/replicas/*"))
                return not (client.jobs(states=LIVE_STATES) or any(held) or unforgotten)

        client = self._cluster.client
        wait_until(is_idle, "every job to end, and every log to arrive", timeout=240)

    def audit(self):
        """Returns the problems, and a count of the attempts' outcomes."""
        client, problems, outcomes = self._cluster.client, [], Counter()
        jobs, spans = {job["id"]: job for job in client.jobs()}, defaultdict(list)
        if sorted(jobs) != sorted(self.acknowledged):
            problems.append(f"lost or doubled: jobs {sorted(jobs.keys() ^ set(self.acknowledged))}")
        for job in jobs.values():
            if job["state"] != "succeeded":
                problems.append(f"job {job['id']} {job['state']}: {job['reason']}")
            for attempt in client.attempts(job["id"]):
                outcomes[attempt["outcome"]] += 1
                problems += self._audit_attempt(job["id"], attempt)
                for replica in attempt["replicas"]:
                    spans[replica["devices"][0]].append(
                        (attempt["created_at"], replica["ended_at"], job["id"])
                    )
        for device, held in spans.items():
            clashes = [(a[2], b[2]) for a, b in pairwise(sorted(held)) if b[0] < a[1]]
            problems += [f"{device} was given to jobs {pair} at once" for pair in clashes]
        if (self._witnesses / "held-twice").exists():
            problems.append("two processes had one GPU at once")
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("WITNESSES") == str(self._witnesses):
                problems.append(f"left running: {process}")
        return problems, outcomes

    def _audit_attempt(self, job, attempt):
        name, outcome = f"attempt {attempt['number']} of job {job}", attempt["outcome"]
        nodes = {replica["node"] for replica in attempt["replicas"]}
        for_priority = outcome == "preempted" and "priority" in {
            p["cause"] for p in self._cluster.client.preemptions(job=job)
        }
        as_declared = (
            outcome == "node_lost" and nodes & self.declared_lost and "was lost." in attempt["reason"]
        )
        if not (outcome == "succeeded" or for_priority or as_declared):
            yield f"{name} ended as {outcome}: {attempt['reason']}"
        for replica in attempt["replicas"]:
            witness = self._witnesses / f"{job}-{attempt['number']}-{replica['rank']}"
            written = witness.read_text().split() if witness.exists() else []
            logged = [
                line
                for line in self._cluster.logs(job, replica=replica["id"]).splitlines()
                if line.isdecimal()
            ]
            # One that is killed may have printed a line that it had not yet written down.
            if logged not in (written, [*written, str(len(written) + 1)]):
                yield f"rank {replica['rank']} in {name} wrote {written}, but its log has {logged}"
