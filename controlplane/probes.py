from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse

from scheduler.models import Control


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    return HttpResponse("ok\n", content_type="text/plain")


@login_not_required
def readyz(request: HttpRequest) -> HttpResponse:
    try:
        Control.objects.get()
    except (DatabaseError, Control.DoesNotExist):
        return HttpResponse(
            "the database is unreachable or not migrated\n", content_type="text/plain", status=503
        )
    return HttpResponse("ok\n", content_type="text/plain")
