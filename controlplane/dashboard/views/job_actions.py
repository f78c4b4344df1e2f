"""The buttons on a job's page."""

from collections.abc import Callable

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import Http404, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from controlplane.dashboard.pages import Request, checked, refusals_shown, visible_job
from jobs.audit import Actor
from jobs.models import Job
from muster.units import format_duration, parse_duration
from scheduler.actions import jobs as actions


class ScaleForm(forms.Form):
    replicas = forms.IntegerField()


class PriorityForm(forms.Form):
    priority = forms.IntegerField(min_value=-(10**9), max_value=10**9)


def _cancel(job: Job, data: QueryDict, actor: Actor) -> str:
    actions.cancel(job.pk, force="force" in data, actor=actor)
    return "Cancelled."


def _preempt(job: Job, data: QueryDict, actor: Actor) -> str:
    actions.preempt(job.pk, actor=actor)
    return "Preempted. It will stop and go back in line."


def _suspend(job: Job, data: QueryDict, actor: Actor) -> str:
    actions.suspend(job.pk, actor=actor)
    return "Suspended. It stays out of line until it is resumed."


def _resume(job: Job, data: QueryDict, actor: Actor) -> str:
    actions.resume(job.pk, actor=actor)
    return "Resumed."


def _scale(job: Job, data: QueryDict, actor: Actor) -> str:
    replicas = checked(ScaleForm(data))["replicas"]
    actions.scale(job.pk, replicas, actor=actor)
    return f"Pinned at {replicas}."


def _unpin(job: Job, data: QueryDict, actor: Actor) -> str:
    actions.scale(job.pk, None, actor=actor)
    return "The scheduler chooses its size again."


def _priority(job: Job, data: QueryDict, actor: Actor) -> str:
    priority = checked(PriorityForm(data))["priority"]
    actions.set_priority(job.pk, priority, actor=actor)
    return f"Its priority is now {priority}."


def _extend(job: Job, data: QueryDict, actor: Actor) -> str:
    if not actor.user.is_superuser:
        raise PermissionDenied("Only an admin may extend a time limit.")
    try:
        seconds = parse_duration(data.get("time", ""))
    except ValueError as error:
        raise ValidationError("time: %(problem)s.", params={"problem": error}) from None
    return (
        f"It may now run for {format_duration(actions.extend(job.pk, seconds, actor=actor).time_limit or 0)}."
    )


ACTIONS: dict[str, Callable[[Job, QueryDict, Actor], str]] = {
    "cancel": _cancel,
    "preempt": _preempt,
    "suspend": _suspend,
    "resume": _resume,
    "scale": _scale,
    "unpin": _unpin,
    "priority": _priority,
    "extend": _extend,
}


@require_POST
def act(request: Request, job_id: int, action: str) -> HttpResponse:
    job = visible_job(request, job_id)
    if action not in ACTIONS:
        raise Http404(f"A job has no action named {action}.")
    if not job.may_be_changed_by(request.user):
        raise PermissionDenied(f"Only {job.owner} or an admin may change {job}.")
    with refusals_shown(request):
        messages.success(request, ACTIONS[action](job, request.POST, Actor.of(request.user)))
    return redirect(job)
