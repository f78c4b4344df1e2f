"""`muster up --demo` tells its story, on whatever cluster it is given."""

import pytest

from controlplane.embedded.demo import Room
from tests.support.cluster import Cluster
from tests.support.waiting import wait_until


def test_the_story_is_told_once(tmp_path):
    with Cluster(tmp_path) as cluster:
        client = cluster.up("--demo").client
        cluster.await_state(1, "succeeded", timeout=280)
        wait_until(lambda: all(job["ended_at"] for job in client.jobs()), "the other jobs to end")

        jobs = {job["name"]: job for job in client.jobs()[::-1]}
        assert list(jobs) == ["demo", "tokenise-corpus", "urgent-evaluation"]
        assert {job["state"] for job in jobs.values()} == {"succeeded"}
        assert [len(attempt["replicas"]) for attempt in client.attempts(1)][:3] == [2, 4, 2]
        grown, shrunk, *_ = client.preemptions(job=1)[::-1]
        assert (grown["lost_steps"], shrunk["lost_steps"]) == (0, 0)
        assert (shrunk["cause"], shrunk["beneficiary"]) == ("priority", jobs["urgent-evaluation"]["id"])
        assert cluster.outcomes(1).count("failed") == 1
        assert "FINAL step=1100 accuracy=0.9" in cluster.logs(1)

        cluster.stop()
        assert len(cluster.up("--demo").client.jobs()) == 3


@pytest.mark.parametrize(
    ("gpus", "slots", "gpus_each", "fits_the_story"),
    [
        ([2] * 4, 4, 2, True),
        ([8], 4, 2, True),
        ([2] * 3, 6, 1, True),
        ([2], 2, 1, False),
        ([0] * 4, 4, 0, False),
        ([], 1, 0, False),
        ([8] * 1000, 1000, 8, False),
    ],
)
def test_any_cluster_is_divided_among_the_workers(gpus, slots, gpus_each, fits_the_story):
    room = Room.among(gpus)

    assert (room.slots, room.gpus_each, room.fits_the_story) == (slots, gpus_each, fits_the_story)
