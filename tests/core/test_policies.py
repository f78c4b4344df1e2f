"""fifo, firstfit and dragon."""

from dataclasses import replace

import pytest

from scheduler.core import POLICIES, QueueView, Snapshot, decide
from scheduler.core.transitions import apply
from tests.core.builders import (
    checked,
    job,
    nodes,
    on,
    plan_for,
    resized,
    role,
    running,
    settle,
    sizes,
    started,
    then,
)


def async_job(number, workers, **fields):
    return job(number, role(gpu=0, cpu=1, name="ps"), role(workers), resizes_in_place=True, **fields)


def test_firstfit_skips_what_does_not_fit_and_fifo_waits_for_it():
    jobs = job(1, 6), job(2, 4), job(3, 2)
    assert started(plan_for(nodes(1), *jobs, policy="firstfit")) == {1: 6, 3: 2}
    strict = plan_for(nodes(1), *jobs, policy="fifo")
    assert started(strict) == {1: 6}
    assert strict.reasons[3].startswith("Behind job 2, which needs 4 GPUs")


def test_firstfit_goes_by_priority_and_never_preempts():
    low = running(job(1, 4, checkpoints=True), *on(0, range(4)))
    plan = plan_for(nodes(1), low, job(2, 4), job(3, 4, priority=1), job(4, 8, priority=2), policy="firstfit")
    assert started(plan) == {3: 4}
    assert not plan.stops


def test_firstfit_starts_an_elastic_job_at_its_count_or_the_most_that_fits():
    jobs = [job(number, role((2, 8), count=5), checkpoints=True) for number in (1, 2)]
    assert started(plan_for(nodes(1), *jobs, policy="firstfit")) == {1: 5, 2: 3}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_job_that_can_never_run_blocks_nobody(policy):
    assert started(plan_for(nodes(1), job(1, 9), job(2, 8), policy=policy)) == {2: 8}


@pytest.mark.parametrize("policy", POLICIES)
def test_limits_on_a_queue_and_its_users_hold(policy):
    queues = (QueueView("default", quota_milli=2000, borrow_limit_milli=1000, user_limit_milli=2000),)
    jobs = [job(number, owner=owner) for number, owner in enumerate(["ada", "ada", "ada", "bo", "bo"])]
    plan = plan_for(nodes(1), *jobs, policy=policy, queues=queues)
    assert set(started(plan)) == {0, 1, 3}
    assert "ada holds 2 GPUs in queue default, which allows 2 GPUs per user" in plan.reasons[2]
    assert "holds 3 GPUs, with a quota of 2 GPUs and 1 GPU to borrow" in plan.reasons[4]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("pinned", [2, 6])
def test_a_job_that_resizes_in_place_follows_a_pinned_size(policy, pinned):
    cluster = settle(Snapshot(0, nodes(1), (async_job(1, 4),)))
    view = replace(cluster.jobs[0], roles=async_job(1, pinned).roles)
    assert resized(plan_for(nodes(1), view, policy=policy)) == {1: pinned}


def test_an_unknown_policy_is_named():
    with pytest.raises(ValueError, match="unknown policy 'lifo'; choose from goodput"):
        decide(Snapshot(0, (), ()), "lifo")


@pytest.fixture
def grown():
    """A parameter-server job that dragon has grown over both nodes."""
    return settle(
        then(settle(Snapshot(0, nodes(2, 4), (async_job(1, (2, 8)),)), "dragon"), after=60), "dragon"
    )


def test_dragon_grows_jobs_after_60_quiet_seconds_near_their_server_and_no_further_than_max():
    cluster = settle(Snapshot(0, nodes(3, 4), (async_job(1, (2, 5)),)), "dragon")
    early = checked(then(cluster, after=59), "dragon")
    assert (early.acts, early.revisit_at) == (False, 60)
    [resize] = checked(then(cluster, after=60), "dragon").resizes
    assert [(slot.index, slot.node) for slot in resize.added] == [(2, 0), (3, 0), (4, 1)]


def test_dragon_shrinks_for_a_job_that_has_waited_30_seconds_taking_far_workers_first(grown):
    waiting = then(grown, job(2, 3))
    assert not checked(then(waiting, after=29), "dragon").acts
    [resize] = checked(then(waiting, after=30), "dragon").resizes
    assert (resize.replicas, resize.beneficiary) == (5, 2)
    assert {slot.node for slot in resize.removed} == {1}


def test_dragon_shrinks_at_once_for_a_high_priority_job_and_only_once(grown):
    urgent = then(grown, job(2, priority=1))
    plan = checked(urgent, "dragon")
    assert resized(plan) == {1: 7}
    assert not checked(apply(urgent, plan), "dragon").acts
    assert sizes(settle(apply(urgent, plan), "dragon")) == {1: 8, 2: 1}


def test_dragon_shrinks_nobody_for_a_job_whose_server_would_not_fit(grown):
    hungry = job(2, role(2, gpu=0, cpu=64, name="ps"), role(1), priority=1)
    assert not checked(then(grown, hungry), "dragon").acts


def test_dragon_shrinks_the_oldest_job_to_its_least_before_the_next():
    old = running(job(1, (2, 4), checkpoints=True), *on(0, range(4)))
    new = running(job(2, (1, 4), checkpoints=True, submitted_at=5), *on(0, range(4, 8)))
    assert resized(plan_for(nodes(1), old, new, job(3, 3), policy="dragon")) == {1: 2, 2: 3}
