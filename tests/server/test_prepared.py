from datetime import timedelta

from django.db.models import Q

from jobs.models import Job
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
