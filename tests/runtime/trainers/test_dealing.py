"""Dealing the first size's micro-batches to another number of ranks."""

import random

import pytest

from muster_runtime.trainers.dealing import BatchPlan, in_order_taken


def test_sizes_keep_micro_batches_whole_unless_they_may_be_split():
    plan = BatchPlan(ranks=2, batch_size=4, accumulation=3)
    assert plan.sizes() == [1, 2, 3, 6]
    assert plan.sizes(split=True) == [1, 2, 3, 6, 12, 24]
    assert [plan.turns(size) for size in plan.sizes(split=True)] == [6, 3, 2, 1, 1, 1]


def test_a_size_that_does_not_work_is_refused():
    with pytest.raises(ValueError, match="to 3 ranks"):
        BatchPlan(2, 8, 1).pieces(3)


def test_ranks_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match="different numbers"):
        in_order_taken([[1, 2], [3]])


@pytest.mark.parametrize("seed", range(20))
def test_every_size_sees_each_steps_samples_once(seed):
    draw = random.Random(seed)
    plan = BatchPlan(draw.randint(1, 4), draw.randint(1, 6), draw.randint(1, 4))
    turns = draw.randint(1, 11)
    lengths = [plan.batch_size] * (turns - 1) + [draw.randint(1, plan.batch_size)]
    by_rank = [
        [[(turn, rank, row) for row in range(length)] for turn, length in enumerate(lengths)]
        for rank in range(plan.ranks)
    ]
    batches = in_order_taken(by_rank)
    for size in plan.sizes(split=True):
        seen = []
        for rank in range(size):
            steps = list(plan.deal(len(batches), size, rank))
            assert all(len(shares) == plan.turns(size) for shares in steps[:-1])
            for step, shares in enumerate(steps):
                for share in shares:
                    batch = batches[share.number]
                    rows = batch[share.rows(len(batch))]
                    assert all((t // plan.accumulation, r) == (step, share.first_rank) for t, r, _ in rows)
                    seen += rows
        assert sorted(seen) == sorted(sample for batch in batches for sample in batch)
