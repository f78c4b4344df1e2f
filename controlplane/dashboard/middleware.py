"""What every page has in common, the admin's included."""

from collections.abc import Callable
from contextlib import suppress
from datetime import tzinfo
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils import timezone

Handler = Callable[[HttpRequest], HttpResponse]

POLICY = (
    "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
# Swagger UI styles itself inline. Its scripts are held to the same rule as ours.
SWAGGER_POLICY = f"{POLICY}; style-src 'self' 'unsafe-inline'"
TIME_ZONE_COOKIE = "muster_time_zone"


def content_security_policy(get_response: Handler) -> Handler:
    def respond(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        is_swagger = request.resolver_match and request.resolver_match.url_name == "api-docs"
        response["Content-Security-Policy"] = SWAGGER_POLICY if is_swagger else POLICY
        return response

    return respond


def reload_when_signed_out(get_response: Handler) -> Handler:
    """Otherwise htmx would follow the redirect, and put the sign-in page inside the one it was refreshing."""

    def respond(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        is_htmx = "HX-Request" in request.headers
        if is_htmx and response.get("Location", "").startswith(reverse(settings.LOGIN_URL)):
            return HttpResponse(status=401, headers={"HX-Refresh": "true"})
        return response

    return respond


def browser_time_zone(get_response: Handler) -> Handler:
    """Pages tell the time as the reader's clock does. The API stays in UTC."""

    def respond(request: HttpRequest) -> HttpResponse:
        if request.path.startswith("/api/"):
            return get_response(request)
        with timezone.override(_zone(unquote(request.COOKIES.get(TIME_ZONE_COOKIE, "")))):
            return get_response(request)

    return respond


def _zone(name: str) -> tzinfo | None:
    with suppress(KeyError, OSError, ValueError):
        return ZoneInfo(name)
    return None
