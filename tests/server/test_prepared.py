from datetime import timedelta

import pytest
from django.db.models import Q
from django.forms import model_to_dict

from jobs import writes
from jobs.models import Job, Queue
from jobs.prepared import prepared


def test_a_prepared_query_gives_what_the_plain_one_does(world):
    def query(name, since):
        chosen = Job.objects.filter(Q(name=name) | Q(reason=name), submitted_at__gte=since, priority=0)
        return chosen.select_related("queue").order_by("pk")

    jobs = [world.submit(name=name, wait_for_nodes=True) for name in ("a", "100% b'", "a")]
    quick, rows = (
        prepared(query),
        prepared(lambda name, since: query(name, since).values_list("pk", "speeds")),
    )
    for arguments in (
        (job.name, job.submitted_at + timedelta(microseconds=n)) for job in jobs for n in (0, 1)
    ):
        assert [(job, job.submitted_at, job.queue) for job in quick(*arguments)] == [
            (job, job.submitted_at, job.queue) for job in query(*arguments)
        ]
        assert rows(*arguments) == [(job.pk, {}) for job in query(*arguments)]
    assert len(quick("a", jobs[0].submitted_at)) == 2


@pytest.mark.parametrize("names", [[], ["a"], ["a", "%s", "missing"]])
def test_a_list_of_any_length_can_be_an_argument(world, names):
    def query(names, priority):
        return Job.objects.filter(name__in=names, priority=priority).order_by("pk")

    for name in ("a", "%s", "b"):
        world.submit(name=name, wait_for_nodes=True)
    assert prepared(query)(names, 0) == list(query(names, 0))


def test_inserted_rows_get_their_own_ids_across_batches(world, monkeypatch):
    monkeypatch.setattr(writes, "BATCH", 2)
    queues = writes.insert_all(Queue(name=f"q'{n}%s", max_grace=timedelta(seconds=n + 0.5)) for n in range(5))
    assert len(queues) == 5
    for queue in queues:
        assert model_to_dict(Queue.objects.get(pk=queue.pk)) == model_to_dict(queue)


def test_copies_differ_only_in_the_columns_given(world):
    writes.insert_copies(Queue(max_grace=timedelta(minutes=3)), ["name"], [["x"], ["y"]])
    copies = Queue.objects.filter(max_grace=timedelta(minutes=3))
    assert sorted(copies.values_list("name", flat=True)) == ["x", "y"]


def test_an_update_touches_only_the_rows_and_fields_named(world):
    kept, chosen, other = (world.submit(name=name, wait_for_nodes=True) for name in "aab")
    later, queue = chosen.submitted_at + timedelta(days=1), Queue.objects.create(name="vision")
    changes = {"not_before": later, "speeds": {"2": 1.5}, "queue": queue}
    assert writes.update(Job, {"id": [chosen.pk, other.pk], "name": ["a"]}, changes) == [chosen.pk]
    assert writes.update(Job, {"id": []}, changes) == []
    assert list(Job.objects.filter(**changes)) == [chosen]

    kept.name = "unsaved"
    writes.change(kept, reason="100% 'sure'")
    assert (world.reload(kept).name, world.reload(kept).reason) == ("a", "100% 'sure'")
