from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler.core import Demand, Slot, never_fits
from tests.core.builders import GIB, job, node, nodes, nodes_of, on, plan_for, role, running, started


def test_a_gang_takes_the_fewest_nodes_and_the_tightest_for_its_remainder():
    assert nodes_of(plan_for([node(0, 4), node(1, 8), node(2, 2)], job(1, 10)), 1) == [1] * 8 + [2] * 2


def test_a_gang_that_does_not_fit_gets_nothing_and_is_told_what_is_short():
    cluster = [node(0, 4), node(1, 4, cpus=2), node(2, 4, closed="draining")]
    plan = plan_for(cluster, job(1, role(6, cpu=2)))
    assert not plan.acts
    assert plan.reasons[1] == (
        "Needs 6 worker replicas with 1 GPU and 2 CPUs each, but there is room for 5 on 3 nodes: "
        "short of GPUs on 1, short of CPU on 1 and draining on 1."
    )


def test_stranded_room_is_not_offered():
    stranded = (Slot("worker", 0, 0, Demand(1000), (0,)),)
    plan = plan_for(nodes(1, 2), job(1, 2), job(2), policy="firstfit", stranded=stranded)
    assert [(start.job, start.slots[0].devices) for start in plan.starts] == [(2, (1,))]


def test_a_node_that_the_job_failed_on_is_a_last_resort():
    assert nodes_of(plan_for(nodes(2), job(1, 2, avoid=frozenset({0}))), 1) == [1, 1]
    assert started(plan_for(nodes(2), job(1, 9, avoid=frozenset({0})))) == {1: 9}


def test_a_gang_stays_in_one_pool_and_resumes_there():
    cluster = [node(0, pool="a"), node(1, pool="b")]
    plan = plan_for(cluster, job(1, 9), job(2, pool="b"))
    assert list(plan.reasons) == [1]
    assert nodes_of(plan, 2) == [1]


def test_only_a_gang_that_checkpoints_needs_one_store():
    cluster = [node(0, store="a"), node(1, store="b")]
    assert started(plan_for(cluster, job(1, 9))) == {1: 9}
    assert not plan_for(cluster, job(1, 9, checkpoints=True)).acts
    assert "muster agent --shared DIR" in never_fits(job(1, 9, checkpoints=True), cluster)


def test_separate_stores_do_not_hide_the_tightest_node():
    cluster = [node(0, 8, store="a"), node(1, 2, store="b")]
    assert nodes_of(plan_for(cluster, job(1, 2, checkpoints=True)), 1) == [1, 1]


def test_fractions_share_a_device_but_never_straddle_two():
    plan = plan_for(
        nodes(1, 2), *(job(number, role(gpu=gpu)) for number, gpu in enumerate([0.6, 0.6, 0.5, 0.4]))
    )
    assert set(started(plan)) == {0, 1, 3}


def test_gpu_memory_is_counted_per_device():
    jobs = [job(number, role(gpu=0.25, gpu_memory=10 * GIB)) for number in (1, 2)]
    plan = plan_for(nodes(1, 1, gpu_memory=16 * GIB), *jobs)
    assert set(started(plan)) == {1}
    assert "short of GPU memory on 1" in plan.reasons[2]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"gpu_models": ["A100"]}, [1]),
        ({"labels": [("zone", "b")]}, []),
        ({"labels": [("zone", "b")], "tolerations": ["team"]}, [2]),
        ({"labels": [("zone", "b")], "tolerations": ["team=speech"]}, []),
    ],
)
def test_models_labels_and_taints_limit_the_nodes(rules, expected):
    reserved = node(2, labels=frozenset({("zone", "b")}), taints=frozenset({"team=vision"}))
    cluster = [node(0, model="T4"), node(1, model="A100"), reserved]
    assert nodes_of(plan_for(cluster, job(1, role(**rules))), 1) == expected


def test_a_gang_keeps_to_one_rack_unless_that_takes_more_nodes():
    assert set(
        nodes_of(plan_for([node(0, rack="a"), node(1, rack="b"), node(2, rack="b")], job(1, 16)), 1)
    ) == {1, 2}
    cluster = [node(0, rack="a"), node(1, rack="b"), node(2, 4, rack="b"), node(3, 4, rack="b")]
    assert set(nodes_of(plan_for(cluster, job(1, 16)), 1)) == {0, 1}


def test_workers_and_their_parameter_server_share_a_node_where_one_holds_both():
    gang = job(1, role(gpu=0, cpu=8, name="ps"), role(2, cpu=2))
    assert nodes_of(plan_for([node(0, 2, cpus=4), node(1, 4, cpus=16)], gang), 1) == [1, 1, 1]


def test_roles_are_interleaved_when_filling_one_at_a_time_would_fail():
    gang = job(1, role(2, cpu=2), role(2, gpu=0, cpu=2, memory=200 * GIB, name="ps"))
    assert nodes_of(plan_for(nodes(2, 2, cpus=4), gang), 1) == [0, 0, 1, 1]


def test_a_replica_hungry_for_cpu_does_not_strand_gpus():
    usual = running(job(1, role(cpu=4)), *on(2, [0]))
    cluster = [node(0, 4, cpus=16), node(1, 8, cpus=64), node(2, 1)]
    assert nodes_of(plan_for(cluster, usual, job(2, role(cpu=16))), 2) == [1]


def test_a_replica_wider_than_any_node_is_refused_with_what_would_fit():
    assert "the largest, node-0, has 8 GPUs" in never_fits(job(1, role(gpu=12)), nodes(4))
    assert never_fits(job(1, 33), nodes(4)).endswith("At most 32 replicas would fit.")
    assert never_fits(job(1), []).endswith("there are no nodes.")


def test_closed_nodes_and_elastic_sizes_do_not_make_a_job_impossible():
    assert never_fits(job(1, (8, 100)), nodes(1, closed="draining")) is None


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(2, 9)), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(1, 2), st.integers(0, 2), st.integers(0, 5)), min_size=2, max_size=3),
)
def test_a_gang_is_placed_and_accepted_exactly_when_some_arrangement_fits(machines, shapes):
    cluster = [node(number, gpus, cpus) for number, (gpus, cpus) in enumerate(machines)]
    gang = job(1, *(replace(role(*shape), name=f"role-{number}") for number, shape in enumerate(shapes)))
    replicas = [(gpu, cpu) for count, gpu, cpu in shapes for _ in range(count)]

    def holds(homes):
        return all(
            sum(need[resource] for need, home in zip(replicas, homes, strict=True) if home == at)
            <= has[resource]
            for at, has in enumerate(machines)
            for resource in (0, 1)
        )

    possible = any(map(holds, product(range(len(machines)), repeat=len(replicas))))
    assert plan_for(cluster, gang).acts == possible
    assert (never_fits(gang, cluster) is None) == possible
