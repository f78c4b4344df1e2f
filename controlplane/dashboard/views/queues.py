"""Who is waiting, and how each queue stands against its quota."""

from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from controlplane.dashboard.pages import PAGE_SIZE, Request, page_of
from controlplane.dashboard.views.job_list import job_rows
from jobs.models import Job, Queue
from jobs.states import JobState
from scheduler import explain
from scheduler.core import WHOLE_GPU
from scheduler.occupancy import queue_usage


@require_safe
def line(request: Request) -> HttpResponse:
    """Places count everyone's jobs, but only the reader's own queues are listed."""
    queued = Job.objects.visible_to(request.user).filter(state=JobState.QUEUED)
    visible = set(queued.values_list("pk", flat=True))
    places = [place for place in explain.line() if place.job_id in visible] if visible else []
    page = page_of(request, places)
    resting = sorted(visible - {place.job_id for place in places})
    context = {
        "page": page,
        "places": list(zip(page, job_rows(place.job_id for place in page), strict=True)),
        "resting": job_rows(resting[:PAGE_SIZE]),
    }
    return render(request, "dashboard/line.html", context)


@require_safe
def queues(request: Request) -> HttpResponse:
    usage, mine = queue_usage(), set(request.user.queues.values_list("pk", flat=True))
    rows = []
    for queue in Queue.objects.annotate(member_count=Count("members")).order_by("name"):
        used = usage[queue.pk].gpu_milli / WHOLE_GPU
        rows.append(
            {
                "queue": queue,
                "usage": usage[queue.pk],
                "used": used,
                "borrowed": max(used - queue.quota, 0),
                "is_mine": queue.pk in mine,
            }
        )
    return render(request, "dashboard/queues.html", {"rows": rows})
