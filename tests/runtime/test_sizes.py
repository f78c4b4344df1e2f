"""A run that cannot go on as it was at another size goes back, and says why."""

from tests.runtime.harness import NOTICE_AT_5, exit_codes


def test_a_total_that_changes_with_the_size_sends_the_job_back(job):
    assert exit_codes(job.start(1, handler={"total_steps": 96}, **NOTICE_AT_5)) == [42]
    gang = job.start(2, handler={"total_steps": 48})
    assert exit_codes(gang) == [42, 42]
    report = gang[1].report()
    assert (report["world_size"], report["world_sizes"]) == (2, [1])
    assert "its total_steps is 96 at world size 1, but 48 at 2" in report["restart_reason"]
    assert gang[0].events("ready") == [] and job.committed_steps() == [5]


def test_a_job_that_has_opted_out_goes_on_with_its_new_total(job):
    assert exit_codes(job.start(1, handler={"total_steps": 16}, **NOTICE_AT_5)) == [42]
    gang = job.start(2, steps=8, handler={"total_steps": 8}, env={"MUSTER_FIXED_BATCH": "off"})
    assert exit_codes(gang) == [0, 0]


def test_a_scripts_own_limit_is_reported_and_binds_the_next_attempt(job):
    code = """
import signal
from muster_runtime import WorkerPreemptionHandler, split_batch
split_batch(12)
handler = WorkerPreemptionHandler(save=id, restore=lambda _: 1 / 0)
handler.limit_sizes([1, 2, 5, 6], "its shards are fixed")
handler.run(signal.raise_signal, signal.SIGTERM)
"""
    first = job.python(code)
    assert (first.wait(), first.report()["world_sizes"]) == (42, [1, 2, 6])
    assert first.report()["size_reason"] == "its shards are fixed, and its global batch is 12"
    gang = [job.python(code, env) for env in job.new_attempt(3)]
    assert exit_codes(gang) == [42] * 3
    assert "its shards are fixed" in gang[2].report()["restart_reason"]
