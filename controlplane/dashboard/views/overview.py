"""The cluster at a glance."""

from datetime import timedelta
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_safe

from controlplane.dashboard.attention import concerns
from controlplane.dashboard.charts import Span, stacked
from controlplane.dashboard.goodput import Breakdown
from controlplane.dashboard.pages import Request
from controlplane.dashboard.views.job_list import job_rows
from controlplane.dashboard.views.preemptions import preemption_rows, visible_preemptions
from jobs.models import Job
from jobs.states import JobState
from scheduler import ledger, sampling
from scheduler.models import ClusterSample, Node

PERIODS = {
    "15m": timedelta(minutes=15),
    "1h": timedelta(hours=1),
    "24h": timedelta(hours=24),
    "7d": timedelta(days=7),
}
SHORTEST_CHART = timedelta(minutes=1)
GPU_TONES = {"Used": "used", "Idle": "idle", "Down": "down"}
RECENT_JOBS, RECENT_PREEMPTIONS = 10, 4


@require_safe
def overview(request: Request) -> HttpResponse:
    jobs, period, now = Job.objects.visible_to(request.user), _period(request), sampling.measure()
    preemptions = visible_preemptions(request.user).values_list("pk", flat=True)[:RECENT_PREEMPTIONS]
    context = {
        "periods": list(PERIODS),
        "period": period,
        "concerns": concerns(request.user),
        "now": now,
        "gpus": now.used + now.idle + now.down,
        "nodes": Node.objects.known().count(),
        "open_nodes": Node.objects.open().count(),
        "running": Job.objects.filter(state=JobState.RUNNING).count(),
        "jobs": job_rows(jobs.kept().order_by("-id").values_list("pk", flat=True)[:RECENT_JOBS]),
        "preemptions": preemption_rows(preemptions, request.user),
    }
    return render(request, "dashboard/overview.html", context | _history(PERIODS[period], now))


@require_safe
def goodput(request: Request) -> HttpResponse:
    """Fetched apart from the overview, and less often: it reads every running replica's report."""
    since = timezone.now() - PERIODS[_period(request)]
    totals = ledger.totals(Job.objects.visible_to(request.user), "queue", since)
    usage = Breakdown.of("all", ledger.overall(totals.values()))
    return render(request, "dashboard/overview_goodput.html", {"usage": usage})


def _period(request: Request) -> str:
    return asked if (asked := request.GET.get("period", "")) in PERIODS else "1h"


def _history(period: timedelta, now: ClusterSample) -> dict[str, Any]:
    samples = ClusterSample.objects.filter(at__gte=now.at - period)
    if period > sampling.FINE_FOR:
        samples = samples.filter(lasting=True)
    rows = list(samples.values_list("at", "used", "idle", "down", "waiting"))
    # A young cluster's history fills the chart, rather than a sliver of it.
    span = Span(min(rows[0][0] if rows else now.at, now.at - SHORTEST_CHART), now.at)
    return {
        "gpu_chart": stacked(span, GPU_TONES, [(row[0], row[1:4]) for row in rows]),
        "waiting_chart": stacked(span, {"Waiting": "queued"}, [(row[0], row[4:]) for row in rows]),
    }
