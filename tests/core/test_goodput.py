from dataclasses import replace

import pytest

from scheduler.core import Phase, QueueView, Settings, Slot, Snapshot, SpeedCurve, StopCause, learn_speed
from tests.core.builders import (
    HOUR,
    SOON,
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
    stopped,
    then,
    without,
)

LINEAR = SpeedCurve.declared({1: 1, 64: 64})
PEAKS_AT_2 = SpeedCurve.declared({1: 1, 2: 1.9, 64: 1.0})


def elastic(number, replicas=(1, 8), **fields):
    return job(number, replicas, checkpoints=True, **fields)


def whole_node(view):
    return running(view, *on(0, range(8)))


def test_an_elastic_job_starts_at_once_at_the_size_that_suits_it():
    assert started(plan_for(nodes(1), elastic(1))) == {1: 8}
    assert started(plan_for(nodes(1), elastic(1, speed=PEAKS_AT_2))) == {1: 2}
    assert started(plan_for(nodes(1, 7), elastic(1, role((1, 8), sizes=(1, 2, 4, 8))))) == {1: 4}


def test_spare_gpus_go_to_the_job_that_gains_most():
    assert started(plan_for(nodes(1), elastic(1, speed=PEAKS_AT_2), elastic(2, speed=LINEAR))) == {1: 2, 2: 6}


def test_an_elastic_job_shrinks_for_a_newcomer_and_grows_back():
    shared = settle(then(settle(Snapshot(0, nodes(1), (elastic(1),))), job(2, 4), after=SOON))
    assert sizes(shared) == {1: 4, 2: 4}
    assert sizes(settle(then(without(shared, 2), after=SOON))) == {1: 8}


def test_a_small_gain_waits_until_it_repays_the_restart():
    seven = running(elastic(1), *on(0, range(7)))
    assert not plan_for(nodes(1), seven, now=100).acts
    assert resized(plan_for(nodes(1), seven, now=HOUR)) == {1: 8}
    assert not plan_for(nodes(1), replace(seven, restart_cost=HOUR), now=HOUR).acts


def test_a_job_past_its_best_size_shrinks_for_its_own_sake():
    curve = SpeedCurve.declared({1: 1, 2: 2, 8: 1})
    [resize] = plan_for(nodes(1), whole_node(elastic(1, speed=curve))).resizes
    assert (resize.replicas, resize.beneficiary) == (2, None)


def test_shrinking_comes_before_stopping():
    rigid = running(job(1, 4, checkpoints=True), *on(0, range(4)))
    plan = plan_for(nodes(1), rigid, running(elastic(2), *on(0, range(4, 8))), job(3, 2, priority=1))
    assert (stopped(plan), resized(plan)) == (set(), {2: 2})


def test_the_victim_is_the_job_that_loses_least_and_the_rest_are_spared():
    old, new = (
        running(job(number, 3, placed_at=at), *on(0, range(at, at + 3))) for number, at in ((1, 0), (2, 3))
    )
    saves = running(job(3, 2, checkpoints=True), *on(0, [6, 7]))
    assert stopped(plan_for(nodes(1), old, new, saves, job(4, 2, priority=1))) == {3}
    assert stopped(plan_for(nodes(1), old, new, saves, job(4, 3, priority=1))) == {2}


def test_the_minimum_running_time_counts_from_the_first_step_and_yields_only_to_priority():
    veteran = whole_node(job(1, 8, checkpoints=True, gpu_seconds=1e6, first_step_at=SOON - 10))
    shielded = plan_for(nodes(1), veteran, job(2))
    assert (shielded.acts, shielded.revisit_at) == (False, SOON + 50)
    assert "have not had their minimum run of 60 seconds" in shielded.reasons[2]
    assert stopped(plan_for(nodes(1), veteran, job(2), now=SOON + 50)) == {1}
    assert stopped(plan_for(nodes(1), veteran, job(2, priority=1))) == {1}


def test_a_wait_for_gpus_is_not_blamed_on_the_minimum_run_of_a_job_that_holds_none():
    cpus_only = job(2, role(gpu=0, cpu=1), checkpoints=True, gpu_seconds=1e6, first_step_at=SOON - 10)
    slot = Slot("worker", 0, 0, cpus_only.roles[0].demand, ())
    shielded = replace(cpus_only, phase=Phase.RUNNING, slots=(slot,))
    assert "minimum run" not in plan_for(nodes(1), whole_node(job(1, 8)), shielded, job(3)).reasons[3]


@pytest.mark.parametrize("fields", [{}, {"checkpoints": True, "may_lose_work": True}])
def test_a_job_that_may_not_save_is_not_stopped_by_choice(fields):
    veteran = whole_node(job(1, 8, gpu_seconds=1e6, **fields))
    assert not plan_for(nodes(1), veteran, job(2)).acts
    assert stopped(plan_for(nodes(1), veteran, job(2, priority=1))) == {1}


def test_a_job_that_has_waited_long_enough_goes_before_newcomers():
    veteran = job(1, 8, checkpoints=True, gpu_seconds=10 * HOUR, run_seconds=HOUR)
    for now, first in ((2 * HOUR, 2), (Settings().ageing + 2 * HOUR, 1)):
        assert started(plan_for(nodes(1), veteran, job(2, 8, submitted_at=now), now=now)) == {first: 8}


def test_a_queue_takes_back_its_quota_even_from_a_higher_priority_but_no_more():
    queues = (QueueView("a", 4000), QueueView("b", 4000))
    borrowers = [running(job(n, 2, queue="b", priority=5), *on(0, [2 * n, 2 * n + 1])) for n in range(4)]
    cluster = Snapshot(
        SOON, nodes(1), (*borrowers, job(4, 4, queue="a"), job(5, 2, queue="a")), queues=queues
    )
    assert {stop.cause for stop in checked(cluster).stops} == {StopCause.RECLAIM}
    assert sorted(sizes(settle(cluster)).values()) == [2, 2, 4]


def test_priority_does_not_reach_into_another_queues_quota():
    guaranteed = whole_node(job(1, 8, queue="a"))
    assert not plan_for(nodes(1), guaranteed, job(2, priority=9), queues=(QueueView("a", 8000),)).acts


def test_lent_gpus_are_shared_by_weight():
    queues = (QueueView("a", weight=3), QueueView("b"))
    first = tuple(job(number, queue="b", checkpoints=True) for number in range(8))
    later = [job(number, queue="a", checkpoints=True) for number in range(8, 16)]
    shared = settle(then(settle(Snapshot(0, nodes(1), first, queues=queues)), *later, after=SOON))
    assert sum(number >= 8 for number in sizes(shared)) == 6
    pair = elastic(1, queue="a"), elastic(2, queue="b")
    assert started(plan_for(nodes(1), *pair, queues=queues)) == {1: 6, 2: 2}


def test_a_learned_curve_ignores_outliers_and_stays_hopeful_about_untried_sizes():
    curve = learn_speed([(2, 10.0), (2, 10.0), (2, 0.1), (8, 40.0), (16, 40.0), (4, 0.0)])
    assert [curve.at(size) for size in (2, 4, 8)] == pytest.approx([10, 20, 40])
    assert 40 < curve.at(32) < 45
    assert learn_speed([(2, 0.0)]) is None
    assert learn_speed([(1, 5.0), (4, 5.0)], fixed_batch=False).at(4) == 20
