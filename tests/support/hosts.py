"""A real Muster whose nodes are separate agents: each has its own state and work folder, and all one store.

The simulated nodes of `muster up --nodes N` share a work folder, which hides what a move loses.
"""

from tests.support.cluster import Cluster
from tests.support.waiting import wait_until


class Hosts(Cluster):
    """`with Hosts(folder) as hosts: hosts.join(2, "--gpus", 1)` gives the nodes host-0 and host-1."""

    def __init__(self, folder, **variables):
        super().__init__(folder, **variables)
        self.store = folder / "store"
        self.agents = {}

    def join(self, count, *flags):
        """Adds agents with these flags, after starting the server if need be."""
        if self.server is None:
            self.up("--nodes", 0)
        for _ in range(count):
            self.start_agent(f"host-{len(self.agents)}", *flags)
        return self

    def start_agent(self, name, *flags):
        self.agents[name] = self.agent(name, "--shared", self.store, *flags)

    def state_of(self, name):
        return self.home / "agents" / name

    def cut_power(self, name):
        """Kills a host's agent and replicas, and tells the server that it is lost."""
        self.agents[name].kill()
        self.agents[name].wait()
        self.kill_replicas(self.state_of(name))
        self.client.declare_lost(name)

    def nodes_of(self, job):
        """Those of its latest attempt."""
        return [replica["node"] for replica in self.client.attempts(job)[-1]["replicas"]]

    def folder_of(self, job):
        """Its folder on the store."""
        return next(self.store.glob(f"jobs/{job}-*"))

    def move(self, job):
        """Suspends a running job and has it placed again, away from rank 0's host. Returns that host."""
        left, attempts = self.nodes_of(job)[0], len(self.outcomes(job))
        self.client.suspend(job)
        self.await_state(job, "suspended")
        self.client.cordon(left)
        self.client.resume(job)
        wait_until(lambda: len(self.outcomes(job)) > attempts, f"job {job} to be placed again", timeout=120)
        self.client.uncordon(left)
        return left
