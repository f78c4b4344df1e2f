"""Agents join a server that has no nodes of its own."""

from tests.support.hosts import Hosts


def test_the_first_agents_store_becomes_the_pools(tmp_path):
    with Hosts(tmp_path) as hosts:
        hosts.join(1, "--gpus", 0, "--cpus", 1)
        assert "not the pool's store" not in hosts.output("host-0")

        hosts.agent("untold", "--gpus", 0, "--cpus", 1)
        hosts.client.cordon("host-0")
        job = hosts.submit("echo $MUSTER_CHECKPOINT_DIR", checkpoints=True)
        hosts.await_state(job, "succeeded")
        assert hosts.logs(job).startswith(str(hosts.store))

        hosts.agent("astray", "--shared", tmp_path / "typo")
        assert f"is not the pool's store {hosts.store}," in hosts.output("astray")
