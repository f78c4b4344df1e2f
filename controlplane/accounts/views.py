from typing import Any

from django.contrib.auth import login
from django.contrib.auth.views import LoginView
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from controlplane.accounts.actions import redeem_sign_in_code


class SignInView(LoginView):
    """By password, or by the one-time link that `muster up` and `muster dashboard` print."""

    template_name = "sign_in.html"

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        code = request.GET.get("code")
        if code and request.method == "GET" and (user := redeem_sign_in_code(code)):
            login(request, user)
        if request.user.is_authenticated and (code or not self.get_redirect_url()):
            return HttpResponseRedirect(self.get_success_url())
        return self.render_to_response(self.get_context_data(link_is_spent=bool(code)))
