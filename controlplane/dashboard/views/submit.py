"""Writing a spec, trying it and submitting it."""

import hashlib
import secrets
from pathlib import Path
from typing import Any

from django import forms
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_POST

from controlplane.dashboard.pages import Request, understood, visible_job
from controlplane.dashboard.problems import located
from controlplane.dashboard.views.job import as_yaml
from jobs.audit import Actor
from jobs.spec.errors import SpecError
from jobs.spec.parsing import read_spec
from scheduler.actions.submit import submit
from scheduler.explain import dry_run

EXAMPLES = {
    "hello": "Hello",
    "elastic": "Elastic",
    "pytorch": "PyTorch",
    "tensorflow": "TensorFlow",
}
_EXAMPLE_FOLDER = Path(__file__).parents[1] / "examples"


class StartingPoint(forms.Form):
    example = forms.ChoiceField(choices=EXAMPLES, required=False)
    clone = forms.IntegerField(required=False)


@require_http_methods(["GET", "HEAD", "POST"])
def editor(request: Request) -> HttpResponse:
    context = {"examples": EXAMPLES, "nonce": secrets.token_hex(8)}
    if request.method != "POST":
        return render(request, "dashboard/submit.html", context | _starting_point(request))
    source = _source(request)
    # A double click submits once. Coming back and changing the text makes another job.
    key = hashlib.sha256(f"{request.POST.get('nonce') or context['nonce']}\n{source}".encode()).hexdigest()
    try:
        job = submit(read_spec(source.encode()), actor=Actor.of(request.user), idempotency_key=key)
    except SpecError as error:
        refused = {"source": source, "problems": located(error, source)}
        return render(request, "dashboard/submit.html", context | refused)
    return redirect(job)


@require_POST
def check(request: Request) -> HttpResponse:
    """The dry run, which the editor asks for at each pause in the typing."""
    source = _source(request)
    context: dict[str, Any]
    try:
        spec = read_spec(source.encode())
        context = {"spec": spec, "answer": dry_run(spec, Actor.of(request.user))}
    except SpecError as error:
        context = {"problems": located(error, source)}
    return render(request, "dashboard/submit_check.html", context)


def _source(request: Request) -> str:
    return request.POST.get("source", "").replace("\r\n", "\n")


def _starting_point(request: Request) -> dict[str, Any]:
    query = understood(StartingPoint(request.GET))
    if "clone" in query:
        job = visible_job(request, query["clone"])
        return {"source": as_yaml(job, short=True), "original": job}
    example = query.get("example", "hello")
    return {"source": (_EXAMPLE_FOLDER / f"{example}.yaml").read_text(), "example": example}
